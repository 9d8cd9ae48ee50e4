// Package devservers runs throwaway Postgres and NATS servers on loopback, for the
// demo, the benchmark and tests. The servers are real and durable: Postgres
// keeps fsync and synchronous_commit on.
package devservers

import (
	"context"
	"errors"
	"os"
)

// The ports of `semel dev`. docker-compose.yml publishes the same.
const (
	DevPostgresPort = 54329
	DevNATSPort     = 42229
)

// EnvComposeSecret has the password and the token of the servers of docker-compose.yml.
const EnvComposeSecret = "SEMEL_COMPOSE_SECRET"

// ComposePostgresURL is the address of the Postgres of docker-compose.yml.
func ComposePostgresURL() string { return serverURL(os.Getenv(EnvComposeSecret), DevPostgresPort) }

// ComposeNATSURL is the address of its NATS.
func ComposeNATSURL() string {
	return (&NATS{opts: NATSOptions{Port: DevNATSPort, Token: os.Getenv(EnvComposeSecret)}}).URL()
}

// Options configures Start. The zero value picks free ports and temporary
// directories.
type Options struct {
	Postgres PostgresOptions
	NATS     NATSOptions
}

// Stack is a Postgres and a NATS server.
type Stack struct {
	Postgres *Postgres
	NATS     *NATS
}

// Start starts both servers. ctx bounds the start only: they run until Close.
// After an error nothing is left running.
func Start(ctx context.Context, opts Options) (*Stack, error) {
	// NATS would make a parent that the two share, and close it to Postgres's user.
	if err := makeParents(opts.Postgres.Dir); err != nil {
		return nil, err
	}
	broker, err := StartNATS(opts.NATS)
	if err != nil {
		return nil, err
	}
	postgres, err := StartPostgres(ctx, opts.Postgres)
	if err != nil {
		return nil, errors.Join(err, broker.Close())
	}
	return &Stack{Postgres: postgres, NATS: broker}, nil
}

// Close stops both servers and removes their temporary files.
func (s *Stack) Close() error {
	return errors.Join(s.NATS.Close(), s.Postgres.Close())
}
