// Package grpckey carries idempotency keys over unary gRPC calls.
//
// On the server, [Server.Intercept] runs a handler once for each key and answers
// repeats with the stored response. The handler can write in the key's own
// transaction, from [Tx].
//
// On the client, [Client.Intercept] sends a call at most once and sorts its
// outcome into never sent, refused and unknown. [Child] and [Handoff] give each
// of a task's calls a key that survives a retry.
package grpckey
