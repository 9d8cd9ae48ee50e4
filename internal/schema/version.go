package schema

import (
	"context"
	"fmt"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/semel/semel/internal/pg"
)

// Current is the version of the schema that this release runs on.
const Current = 3

// MinPostgres is the oldest server that has all that the SQL uses.
const MinPostgres = 13

// Open returns a schema on which each transaction refuses any version but the current one.
func Open(pool *pgxpool.Pool, name string) (*pg.DB, error) {
	db, err := pg.New(pool, name)
	if err == nil {
		db.RequireVersion(Current)
	}
	return db, err
}

type querier interface {
	QueryRow(ctx context.Context, sql string, args ...any) pgx.Row
}

// Version is the newest migration applied, or 0.
func Version(ctx context.Context, db *pg.DB) (int, error) {
	return VersionOn(ctx, db, db.Pool())
}

// VersionOn is Version in a transaction.
func VersionOn(ctx context.Context, db *pg.DB, q querier) (version int, err error) {
	var server int
	var encoding string
	var exists, ours bool
	// The table of sent messages, under its name in any version, tells Semel's schema from another tool's.
	err = q.QueryRow(ctx, `SELECT current_setting('server_version_num')::int / 10000, current_setting('server_encoding'),
		EXISTS (SELECT FROM pg_catalog.pg_tables WHERE schemaname = $1::text AND tablename = 'migrations'),
		EXISTS (SELECT FROM pg_catalog.pg_tables WHERE schemaname = $1::text AND tablename IN ('relay_outbox_sent', 'outbox_sent'))`,
		db.Schema()).Scan(&server, &encoding, &exists, &ours)
	switch {
	case err != nil:
		return 0, err
	case server < MinPostgres:
		return 0, fmt.Errorf("%w: the server is Postgres %d, and Semel needs %d or later", pg.ErrUnusable, server, MinPostgres)
	case encoding != "UTF8" && encoding != "SQL_ASCII":
		return 0, fmt.Errorf("%w: its encoding is %s, and keys need UTF8", pg.ErrUnusable, encoding)
	case !exists:
		return 0, nil
	case !ours:
		return 0, fmt.Errorf("%w: schema %s has a table called migrations that is not Semel's; choose another schema", pg.ErrUnusable, db.Schema())
	}
	err = q.QueryRow(ctx, db.SQL(`SELECT coalesce(max(version), 0) FROM {schema}.migrations`)).Scan(&version)
	return version, err
}

// Check says why tasks cannot be run on this schema now.
func Check(ctx context.Context, db *pg.DB) error {
	version, err := Version(ctx, db)
	if err != nil {
		return err
	}
	return CheckVersion(db, version)
}

// CheckVersion refuses any version but the current one, and says what to do.
func CheckVersion(db *pg.DB, version int) error {
	if version == Current {
		return nil
	}
	remedy := "call migrations.Up or run `semel migrate`"
	if version > Current {
		remedy = "build this program with the release that migrated it"
	}
	return fmt.Errorf("%w: schema %s is at version %d and this release needs %d; %s", pg.ErrUnusable, db.Schema(), version, Current, remedy)
}
