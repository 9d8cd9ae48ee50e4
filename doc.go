// Package semel holds the vocabulary that the rest of Semel shares: the
// [Identity] of a task, the keys it is made of, and the classes of failure
// that steer what happens after an error.
//
// The work is done in the other packages:
//
//   - consumer runs JetStream tasks, each once.
//   - outbox publishes messages that were committed in a transaction, each once.
//   - effect records outside calls, so that none is repeated blind.
//   - await lets a long task wait, and progress lets it show its work.
//   - tasks signals, cancels, follows and schedules tasks from outside, with
//     httptasks below it.
//   - dedupe is the inbox without a broker, with httpkey and grpckey below it.
//   - mcptool makes MCP tools safe to retry, and sqltx joins Semel to database/sql.
//   - migrations creates the tables, admin operates them, and semeltest tests
//     your handlers against real servers.
package semel
