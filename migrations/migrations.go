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
	"io/fs"
	"strings"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/semel/semel/internal/store"
)

//go:embed sql/*.sql
var files embed.FS

// Up applies the migrations that the schema lacks, in one transaction. Any
// number of processes may call it at once. A schema that is current, or newer
// than this release, is only read, so the role need not own it.
func Up(ctx context.Context, pool *pgxpool.Pool, schema string) error {
	if pool == nil {
		return errors.New("semel: migrations.Up needs a pool")
	}
	s, err := store.New(pool, schema)
	if err != nil {
		return err
	}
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
	if from == 0 {
		script.WriteString(store.Bootstrap)
	}
	for version := from + 1; ; version++ {
		// A version is all the files that start with its number, in the order of their names.
		names, err := fs.Glob(files, fmt.Sprintf("sql/%03d_*.sql", version))
		if err != nil {
			return "", err
		}
		if len(names) == 0 {
			break
		}
		for _, name := range names {
			body, err := files.ReadFile(name)
			if err != nil {
				return "", err
			}
			fmt.Fprintf(&script, "\n%s", body)
		}
		fmt.Fprintf(&script, "\nINSERT INTO {schema}.migrations (version) VALUES (%d);\n", version)
	}
	return s.SQL(script.String()), nil
}
