// Package mcptool makes MCP tools safe to retry, on both sides of the official
// Go SDK.
//
// In a long handler, [Open] turns a session's tools into effects and memos. In a
// server, [Middleware] runs each key once, in a transaction that the tool can
// use. For a client or a server that cannot be changed, there is `semel mcp`.
package mcptool
