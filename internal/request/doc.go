// Package request answers a caller that waits, over HTTP, gRPC or MCP. It works out whose
// request it is, runs the handler once for each key, and replays the stored response to a repeat.
// It also holds what the clients of such servers share.
package request
