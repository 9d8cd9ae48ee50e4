// Package migrations creates and upgrades Semel's tables.
//
// Call [Up] at start-up, or print the SQL with [Script] for a migration tool
// of your own. Everything lives in one Postgres schema; the empty name means
// "semel".
package migrations

import (
	"context"
	"embed"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

//go:embed sql/*.sql
var files embed.FS

// limitLockWaits bounds the wait for a table that a dump or a forgotten session holds.
const limitLockWaits = "SET LOCAL lock_timeout = '20s';\n"

// Up applies the migrations that the schema lacks, in one transaction. Any
// number of processes may call it at once. A schema that is current is only read,
// so the role need not own it. One that is newer than this release is an error.
//
// An upgrade is: stop, migrate, start. Up refuses while a worker or a relay is running,
// and changes nothing if a table stays in use for 20 seconds.
func Up(ctx context.Context, pool *pgxpool.Pool, schema string) error {
	if pool == nil {
		return errors.New("semel: migrations.Up needs a pool")
	}
	db, err := pg.New(pool, schema)
	if err != nil {
		return err
	}
	// There is room to wait for another process's migration.
	ctx, cancel := context.WithTimeout(ctx, 3*time.Minute)
	defer cancel()
	err = migrate(ctx, db)
	if pg.LockTimeout(err) || pg.Collision(err) {
		err = fmt.Errorf("a table is in use, and nothing was changed; stop the programs, dumps and open transactions that use the schema: %w", err)
	}
	if err != nil {
		return fmt.Errorf("semel: migrate schema %s: %w", db.Schema(), err)
	}
	return nil
}

// Script returns the SQL that takes a schema from the given version, 0 for
// none, to the newest. Run it in one transaction. It is empty if there is
// nothing to do.
func Script(schema string, from int) (string, error) {
	db, err := pg.New(nil, schema)
	if err != nil {
		return "", err
	}
	if from < 0 {
		return "", fmt.Errorf("semel: schema version %d is negative", from)
	}
	var script strings.Builder
	for version := from + 1; ; version++ {
		sql, err := versionSQL(version)
		if err != nil {
			return "", err
		}
		if sql == "" {
			break
		}
		fmt.Fprintf(&script, "%s\nINSERT INTO {schema}.migrations (version) VALUES (%d);\n", sql, version)
	}
	if from == 0 {
		return db.SQL(bootstrap + script.String()), nil
	}
	if script.Len() == 0 {
		return "", nil
	}
	return db.SQL(limitLockWaits + script.String()), nil
}

// bootstrap comes before the first migration. CREATE SCHEMA needs a privilege
// on the database even with IF NOT EXISTS, so it runs only if it has to.
const bootstrap = `DO 'BEGIN IF to_regnamespace(''{schema}'') IS NULL THEN CREATE SCHEMA {schema}; END IF; END';

CREATE TABLE {schema}.migrations (
    version    integer PRIMARY KEY,
    applied_at timestamptz NOT NULL DEFAULT now()
);
`

// migrate runs the script for the version that the schema has, under a lock.
func migrate(ctx context.Context, db *pg.DB) error {
	b := db.OwnBatch(time.Minute)
	b.Queue(`SELECT set_config('enable_seqscan', 'on', true), set_config('enable_bitmapscan', 'on', true)`)
	b.Lock("migrations")
	tx, err := db.Begin(ctx, b)
	if err != nil {
		return err
	}
	defer tx.End(ctx)
	version, err := schema.VersionOn(ctx, db, tx.Pgx())
	if err != nil {
		return err
	}
	if version >= schema.Current {
		return schema.CheckVersion(db, version)
	}
	sql, err := Script(db.Schema(), version)
	if err != nil {
		return err
	}
	if _, err := tx.Pgx().Exec(ctx, sql); err != nil {
		return err
	}
	return tx.Commit(ctx, db.NewBatch())
}
