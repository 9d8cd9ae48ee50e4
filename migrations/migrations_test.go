package migrations_test

import (
	"context"
	"errors"
	"net/url"
	"strings"
	"sync"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/semel/semel"
	"github.com/semel/semel/dedupe"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/migrations"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// usable makes the check that a worker starts with, and then runs a task.
func usable(ctx context.Context, pool *pgxpool.Pool, name string) error {
	db, err := pg.New(pool, name)
	if err != nil {
		return err
	}
	if err := schema.Check(ctx, db); err != nil {
		return err
	}
	inbox, err := dedupe.New(dedupe.Config{Pool: pool, Name: "orders", Schema: name})
	if err != nil {
		return err
	}
	_, err = dedupe.Do(semel.WithKey(ctx, semel.NewKey()), inbox, dedupe.Fingerprint{}, func(context.Context, pgx.Tx) (int, error) { return 1, nil })
	return err
}

func wantUp(t *testing.T, pool *pgxpool.Pool, schema string) {
	t.Helper()
	if err := errors.Join(migrations.Up(t.Context(), pool, schema), usable(t.Context(), pool, schema)); err != nil {
		t.Errorf("schema %q: %v", schema, err)
	}
}

func wantError(t *testing.T, err error, cause string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), cause) {
		t.Errorf("got %v, want an error about %q", err, cause)
	}
}

func TestManyProcessesMigrateAtOnce(t *testing.T) {
	t.Parallel()
	env := testenv.New(t)
	// At this level a process that waited would not see what the first had done.
	pool := testenv.Pool(t, env.DatabaseURL+"&default_transaction_isolation=serializable")
	var all sync.WaitGroup
	barrier := make(chan struct{})
	for range 10 {
		all.Go(func() { <-barrier; wantUp(t, pool, "") })
	}
	close(barrier)
	all.Wait()
	if n := env.Count(`SELECT count(*) FROM semel.migrations`); n != schema.Current {
		t.Errorf("%d versions are recorded, want %d", n, schema.Current)
	}
}

const describe = `SELECT string_agg(line, E'\n' ORDER BY line) FROM (
	SELECT concat_ws(' ', relname, relkind, reloptions, attnum, attname, format_type(atttypid, atttypmod), attnotnull, attidentity, pg_get_expr(adbin, adrelid))
	FROM pg_class c JOIN pg_attribute a ON attrelid = c.oid AND attnum > 0 LEFT JOIN pg_attrdef ON adrelid = c.oid AND adnum = attnum
	WHERE relnamespace = 'semel'::regnamespace
	UNION ALL SELECT indexdef FROM pg_indexes WHERE schemaname = 'semel'
	UNION ALL SELECT pg_get_functiondef(oid) FROM pg_proc WHERE pronamespace = 'semel'::regnamespace
	UNION ALL SELECT 'version ' || version FROM semel.migrations) all_of_it(line)`

func TestScriptMakesWhatUpMakes(t *testing.T) {
	t.Parallel()
	byUp, byScript := testenv.New(t), testenv.New(t)
	wantUp(t, byUp.Pool, "")
	script, err := migrations.Script("", 0)
	if err != nil {
		t.Fatal(err)
	}
	// One statement at a time, as psql and most migration tools send them.
	for statement := range strings.SplitSeq(script, ";\n") {
		byScript.Exec(statement)
	}
	if got, want := testenv.Value[string](byScript, describe), testenv.Value[string](byUp, describe); got != want || !strings.Contains(got, "outbox_by_due") {
		t.Errorf("the script made:\n%s\n\nUp made:\n%s", got, want)
	}
	wantUp(t, byScript.Pool, "")
}

func TestScriptIsEmptyWhenThereIsNothingToDo(t *testing.T) {
	t.Parallel()
	for _, from := range []int{schema.Current, 1000} {
		if script, err := migrations.Script("", from); script != "" || err != nil {
			t.Errorf("from %d: got %q, %v", from, script, err)
		}
	}
	_, err := migrations.Script("", -1)
	wantError(t, err, "negative")
}

func TestOnlyTheCurrentSchemaIsAccepted(t *testing.T) {
	t.Parallel()
	env := testenv.New(t)
	wantError(t, usable(t.Context(), env.Pool, ""), "migrations.Up")
	wantUp(t, env.Pool, "")
	env.Exec(`INSERT INTO semel.migrations (version) VALUES (99)`)
	wantError(t, usable(t.Context(), env.Pool, ""), "the release that migrated it")
	wantError(t, migrations.Up(t.Context(), env.Pool, ""), "the release that migrated it")
}

func TestFailedMigrationLeavesNothing(t *testing.T) {
	t.Parallel()
	env := testenv.New(t)
	env.Exec(`CREATE TABLE audit (mine int)`)
	wantError(t, migrations.Up(t.Context(), env.Pool, "public"), `"audit" already exists`)
	if n := env.Count(`SELECT count(*) FROM pg_tables WHERE schemaname = 'public'`); n != 1 {
		t.Errorf("the schema has %d tables, want 1", n)
	}
}

func TestAnotherToolsMigrationsTableIsNotTakenForOurs(t *testing.T) {
	t.Parallel()
	env := testenv.New(t)
	env.Exec(`CREATE TABLE migrations AS SELECT 7 AS version`)
	wantError(t, migrations.Up(t.Context(), env.Pool, "public"), "not Semel's")
}

func TestOddSchemaNames(t *testing.T) {
	t.Parallel()
	env := testenv.New(t)
	for _, schema := range []string{"select", "Select", "1-a", "--", strings.Repeat("s", 63), "public"} {
		wantUp(t, env.Pool, schema)
	}
	for _, schema := range []string{`a"b`, "a'b", "a.b", "a b", "a;", "größe", "a\n", "{schema}", strings.Repeat("s", 64)} {
		wantError(t, migrations.Up(t.Context(), env.Pool, schema), "schema name")
		_, err := migrations.Script(schema, 0)
		wantError(t, err, "schema name")
	}
	wantError(t, migrations.Up(t.Context(), env.Pool, "pg_mine"), "pg_mine")
	wantError(t, migrations.Up(t.Context(), nil, ""), "pool")
}

func TestRoleNeedsNoMoreThanItUses(t *testing.T) {
	t.Parallel()
	env := testenv.NewPrivate(t) // A role belongs to the whole server.
	env.Exec(`CREATE ROLE tenant LOGIN PASSWORD 'tenant'`)
	address, err := url.Parse(env.DatabaseURL)
	if err != nil {
		t.Fatal(err)
	}
	address.User = url.UserPassword("tenant", "tenant")
	pool := testenv.Pool(t, address.String())
	wantError(t, migrations.Up(t.Context(), pool, ""), "permission denied")

	env.Exec(`CREATE SCHEMA given AUTHORIZATION tenant`)
	wantUp(t, pool, "given")

	wantUp(t, env.Pool, "")
	env.Exec(`GRANT USAGE ON SCHEMA semel TO tenant; GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA semel TO tenant`)
	wantUp(t, pool, "")
}
