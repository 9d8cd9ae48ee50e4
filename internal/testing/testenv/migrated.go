package testenv

import (
	"testing"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/semel/semel/migrations"
)

// NewMigrated is New with Semel's tables in the default schema.
func NewMigrated(t testing.TB, options ...Option) *Env {
	t.Helper()
	return newEnv(t, MigratedDatabase(t), apply(options).NATS)
}

// MigratedDatabase is Database with Semel's tables in the default schema. It copies
// a template, which takes a fraction of the time that migrating does.
func MigratedDatabase(t testing.TB) string {
	t.Helper()
	needMain(t)
	postgres, err := shared.postgres()
	check(t, "start Postgres", err)
	template, err := shared.template()
	check(t, "make the template", err)
	url, drop, err := postgres.CopyDatabase(t.Context(), template)
	check(t, "create a database", err)
	t.Cleanup(drop)
	return url
}

// makeTemplate returns the name of a new database, which ends with the server.
func makeTemplate() (string, error) {
	postgres, err := shared.postgres()
	if err != nil {
		return "", err
	}
	ctx, cancel := bounded()
	defer cancel()
	url, _, err := postgres.NewDatabase(ctx)
	if err != nil {
		return "", err
	}
	pool, err := pgxpool.New(ctx, url)
	if err != nil {
		return "", err
	}
	defer pool.Close()
	return pool.Config().ConnConfig.Database, migrations.Up(ctx, pool, "")
}
