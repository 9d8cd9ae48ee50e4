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

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/semel/semel/internal/store"
)

//go:embed sql/*.sql
var files embed.FS

// Up applies the migrations that the schema lacks, in one transaction. Any
// number of processes may call it at once. A schema that is current, or newer
// than this release, is only read, so the role need not own it.
//
// Workers may be running. Up tries for a minute to lock the tables that it
// changes. Each try holds their writers up for about two seconds at most, and they
// then wait for the migration itself.
func Up(ctx context.Context, pool *pgxpool.Pool, schema string) error {
	if pool == nil {
		return errors.New("semel: migrations.Up needs a pool")
	}
	s, err := store.New(pool, schema)
	if err != nil {
		return err
	}
	// There is room to wait for another process's migration, and then for the tables.
	ctx, cancel := context.WithTimeout(ctx, 3*lockLimit)
	defer cancel()
	err = s.Migrate(ctx, func(version int) (string, error) { return Script(schema, version) })
	if err != nil {
		return fmt.Errorf("semel: migrate schema %s: %w", s.Schema(), err)
	}
	return nil
}

// Script returns the SQL that takes a schema from the given version, 0 for
// none, to the newest. Run it in one transaction. It is empty if there is
// nothing to do.
func Script(schema string, from int) (string, error) {
	s, err := store.New(nil, schema)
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
		return s.SQL(store.Bootstrap + script.String()), nil
	}
	return s.SQL(lockSQL(script.String(), lockLimit) + script.String()), nil
}
