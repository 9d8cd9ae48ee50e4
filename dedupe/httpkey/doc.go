// Package httpkey carries idempotency keys over HTTP.
//
// On the server, [Middleware] runs a handler once for each Idempotency-Key and
// answers repeats with the stored response. The handler can write in the key's
// own transaction, from [Tx].
//
// On the client, [Transport] sends a request at most once and says whether a
// failed one may have arrived, and [Statuses] says the same of a response.
// [Child] and [Handoff] give each of a task's calls a key that survives a retry.
package httpkey
