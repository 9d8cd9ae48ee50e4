// Package httpkey carries idempotency keys over HTTP.
//
// On the client, [Transport] sends a request at most once and says whether a
// failed one may have arrived, and [Statuses] says the same of a response.
package httpkey
