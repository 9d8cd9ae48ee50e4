// Package schema has what all features must agree on about the tables: the schema's
// version, a task's id, states and lease, and the form of a stored message. The tables
// themselves are defined in migrations/sql.
package schema
