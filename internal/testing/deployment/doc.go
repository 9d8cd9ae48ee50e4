// Package deployment has only tests. They run Semel as it is deployed: behind
// PgBouncer, with TLS, with the least privileges, on the oldest NATS, and
// fetched from a repository as a new user would. Those that need more than
// Postgres have the build tag deployment.
package deployment
