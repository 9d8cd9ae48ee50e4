package store

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"
)

// MinVersion is the oldest schema that this release runs on.
const MinVersion = 2

// MinPostgres is the oldest server that has all that the SQL uses.
const MinPostgres = 13

// Bootstrap comes before the first migration. CREATE SCHEMA needs a privilege
// on the database even with IF NOT EXISTS, so it runs only if it has to.
const Bootstrap = `DO 'BEGIN IF to_regnamespace(''{schema}'') IS NULL THEN CREATE SCHEMA {schema}; END IF; END';

CREATE TABLE {schema}.migrations (
    version    integer PRIMARY KEY,
    applied_at timestamptz NOT NULL DEFAULT now()
);
`

// ErrUnusable marks a database that Semel cannot run on as it is.
var ErrUnusable = errors.New("unusable database")

type querier interface {
	QueryRow(ctx context.Context, sql string, args ...any) pgx.Row
}

// Version is the newest migration applied, or 0.
func (s *Store) Version(ctx context.Context) (int, error) { return s.version(ctx, s.pool) }

func (s *Store) version(ctx context.Context, q querier) (version int, err error) {
	var server int
	var encoding string
	var exists, ours bool
	err = q.QueryRow(ctx, `SELECT current_setting('server_version_num')::int / 10000, current_setting('server_encoding'),
		EXISTS (SELECT FROM pg_catalog.pg_tables WHERE schemaname = $1::text AND tablename = 'migrations'),
		EXISTS (SELECT FROM pg_catalog.pg_tables WHERE schemaname = $1::text AND tablename = 'outbox_sent')`,
		s.schema).Scan(&server, &encoding, &exists, &ours)
	switch {
	case err != nil:
		return 0, err
	case server < MinPostgres:
		return 0, fmt.Errorf("%w: the server is Postgres %d, and Semel needs %d or later", ErrUnusable, server, MinPostgres)
	case encoding != "UTF8" && encoding != "SQL_ASCII":
		return 0, fmt.Errorf("%w: its encoding is %s, and keys need UTF8", ErrUnusable, encoding)
	case !exists:
		return 0, nil
	case !ours:
		return 0, fmt.Errorf("%w: schema %s has a table called migrations that is not Semel's; choose another schema", ErrUnusable, s.schema)
	}
	err = q.QueryRow(ctx, s.SQL(`SELECT coalesce(max(version), 0) FROM {schema}.migrations`)).Scan(&version)
	return version, err
}

// Check says why tasks cannot be run on this schema now.
func (s *Store) Check(ctx context.Context) error {
	version, err := s.Version(ctx)
	if err == nil && version < MinVersion {
		return fmt.Errorf("%w: schema %s is at version %d and this release needs %d; call migrations.Up or run `semel migrate`",
			ErrUnusable, s.schema, version, MinVersion)
	}
	return err
}

// Migrate runs the script for the schema's version, under a lock.
func (s *Store) Migrate(ctx context.Context, script func(version int) (string, error)) error {
	b := s.own(time.Minute)
	b.queue(`SELECT set_config('enable_seqscan', 'on', true), set_config('enable_bitmapscan', 'on', true)`)
	b.lock("migrations")
	tx, err := s.Begin(ctx, b)
	if err != nil {
		return err
	}
	defer tx.End(ctx)
	version, err := s.version(ctx, tx.tx)
	if err != nil {
		return err
	}
	sql, err := script(version)
	if err != nil || sql == "" {
		return err
	}
	if _, err := tx.tx.Exec(ctx, sql); err != nil {
		return err
	}
	return tx.Commit(ctx, s.NewBatch())
}
