package migrations_test

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/internal/store"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/migrations"
)

var must = testenv.Must

func inSchema(sql string) string { return strings.ReplaceAll(sql, "{schema}", `"semel"`) }

func atVersion1(t *testing.T, env *testenv.Env) *testenv.Env {
	sql, err := migrations.VersionSQL(1)
	must(t, err)
	env.Exec(inSchema(store.Bootstrap + sql + `INSERT INTO {schema}.migrations (version) VALUES (1)`))
	return env
}

// writeTo begins a transaction that holds a writer's lock on the table.
func writeTo(t *testing.T, env *testenv.Env, table string) pgx.Tx {
	tx, err := env.Pool.Begin(t.Context())
	must(t, err)
	t.Cleanup(func() { _ = tx.Rollback(context.Background()) })
	_, err = tx.Exec(t.Context(), `DELETE FROM semel.`+table)
	must(t, err)
	return tx
}

const alterTwo = `ALTER TABLE {schema}.pending ADD later text; ALTER TABLE {schema}.keys ADD later text;`

// migrateUntilBlocked starts a migration of two tables, and returns once it waits for the given one.
func migrateUntilBlocked(t *testing.T, env *testenv.Env, table string) <-chan error {
	done := make(chan error, 1)
	go func() {
		_, err := env.Pool.Exec(t.Context(), inSchema(migrations.LockSQL(alterTwo, migrations.LockLimit)+alterTwo))
		done <- err
	}()
	testenv.Eventually(t, "the migration to wait for "+table, func() bool {
		return env.Count(`SELECT count(*) FROM pg_locks WHERE NOT granted AND relation = $1::text::regclass
			AND database = (SELECT oid FROM pg_database WHERE datname = current_database())`, "semel."+table) > 0
	})
	return done
}

func TestWritersGoOnWhileAMigrationWaitsForALongTransaction(t *testing.T) {
	t.Parallel()
	env := atVersion1(t, testenv.New(t))
	long := writeTo(t, env, "keys")
	done := migrateUntilBlocked(t, env, "keys")
	env.Exec(`SET LOCAL lock_timeout = '20s'; DELETE FROM semel.keys; DELETE FROM semel.pending`)
	must(t, long.Commit(t.Context()))
	must(t, testenv.Receive(t, "the migration", done))
}

func TestAMigrationGivesWayToATransactionThatLocksInAnotherOrder(t *testing.T) {
	t.Parallel()
	env := atVersion1(t, testenv.New(t))
	backwards := writeTo(t, env, "pending")
	done := migrateUntilBlocked(t, env, "pending")
	_, err := backwards.Exec(t.Context(), `DELETE FROM semel.keys`)
	must(t, err)
	must(t, backwards.Commit(t.Context()))
	must(t, testenv.Receive(t, "the migration", done))
}

func TestAMigrationNamesTheTableThatStaysBusy(t *testing.T) {
	t.Parallel()
	env := atVersion1(t, testenv.New(t))
	writeTo(t, env, "pending")
	_, err := env.Pool.Exec(t.Context(), inSchema(migrations.LockSQL(alterTwo, time.Second)+alterTwo))
	if !store.LockTimeout(err) || !strings.Contains(err.Error(), "semel.pending stayed busy") {
		t.Errorf("got %v", err)
	}
}

// A lock that a later statement took by itself would have no timeout and no retry.
func TestTheScriptLocksFirstWhateverItWouldLockLater(t *testing.T) {
	t.Parallel()
	env := atVersion1(t, testenv.New(t))
	old := testenv.Value[[]string](env, `SELECT array_agg(tablename::text) FROM pg_tables WHERE schemaname = 'semel'`)
	script, err := migrations.Script("", 1)
	must(t, err)
	body, err := migrations.VersionSQL(2)
	must(t, err)
	opening, _, _ := strings.Cut(script, inSchema(body))
	locksOf := func(sql string) (tables []string) {
		tx, err := env.Pool.Begin(t.Context())
		must(t, err)
		defer tx.Rollback(t.Context())
		_, err = tx.Exec(t.Context(), sql)
		must(t, err)
		must(t, tx.QueryRow(t.Context(), `SELECT ARRAY(SELECT DISTINCT relname::text FROM pg_locks JOIN pg_class c ON c.oid = relation
			WHERE pid = pg_backend_pid() AND relname = ANY ($1)
				AND mode IN ('ShareLock', 'ShareRowExclusiveLock', 'ExclusiveLock', 'AccessExclusiveLock') ORDER BY 1)`, old).Scan(&tables))
		return tables
	}
	if first, all := locksOf(opening), locksOf(script); !slices.Equal(first, all) {
		t.Errorf("the script locks %v first, and %v in all", first, all)
	}
}

func TestAnUpgradeRewritesAndIndexesNoTableThatCanBeLarge(t *testing.T) {
	t.Parallel()
	env := atVersion1(t, testenv.New(t))
	const storage = `SELECT string_agg(concat_ws(' ', relname, relfilenode, (SELECT count(*) FROM pg_index WHERE indrelid = c.oid)), ', ' ORDER BY relname)
		FROM pg_class c WHERE relnamespace = 'semel'::regnamespace AND relname IN ('keys', 'effects', 'memos', 'attempts', 'outbox_sent')`
	before := testenv.Value[string](env, storage)
	must(t, migrations.Up(t.Context(), env.Pool, ""))
	if after := testenv.Value[string](env, storage); after != before {
		t.Errorf("files and index counts were\n%s\nand are\n%s", before, after)
	}
}

func TestGrantsReachNewTablesAndFunctions(t *testing.T) {
	t.Parallel()
	env := atVersion1(t, testenv.NewPrivate(t)) // A role belongs to the whole server.
	old := testenv.Value[[]string](env, `SELECT array_agg(tablename::text) FROM pg_tables WHERE schemaname = 'semel'`)
	env.Exec(`CREATE ROLE "the worker"; CREATE ROLE reader; CREATE ROLE relay; CREATE ROLE stranger; CREATE ROLE by_default; CREATE ROLE first_owner;
		GRANT SELECT, INSERT, UPDATE, DELETE ON semel.pending TO "the worker";
		GRANT SELECT ON ALL TABLES IN SCHEMA semel TO reader WITH GRANT OPTION;
		GRANT SELECT, INSERT, UPDATE, DELETE ON semel.outbox TO relay;
		CREATE ROLE on_call; GRANT SELECT, UPDATE, DELETE ON semel.pending TO on_call;
		ALTER TABLE semel.pending OWNER TO first_owner;
		REVOKE ALL ON FUNCTION semel.fail FROM PUBLIC; GRANT EXECUTE ON FUNCTION semel.fail TO "the worker";
		ALTER DEFAULT PRIVILEGES REVOKE EXECUTE ON FUNCTIONS FROM PUBLIC;
		ALTER DEFAULT PRIVILEGES IN SCHEMA semel GRANT SELECT ON TABLES TO by_default`)
	script, err := migrations.Script("", 1)
	must(t, err)
	// An application's table, made by the same migration of its own tool.
	env.Exec(`CREATE TABLE semel.salaries (); ` + script)

	may := func(role, table string) string {
		return testenv.Value[string](env, `SELECT coalesce(string_agg(p, ','), '')
			FROM unnest('{SELECT,INSERT,UPDATE,DELETE,SELECT WITH GRANT OPTION}'::text[]) p WHERE has_table_privilege($1::name, $2::text, p)`, role, "semel."+table)
	}
	const write = "SELECT,INSERT,UPDATE,DELETE"
	added := testenv.Value[[]string](env, `SELECT array_agg(tablename::text) FROM pg_tables WHERE schemaname = 'semel' AND tablename <> ALL ($1)`, append(old, "salaries"))
	for _, table := range added {
		got := fmt.Sprintf("%q", []string{may("the worker", table), may("first_owner", table), may("reader", table), may("by_default", table), may("stranger", table)})
		if want := fmt.Sprintf("%q", []string{write, write, "SELECT,SELECT WITH GRANT OPTION", "SELECT", ""}); got != want {
			t.Errorf("on %s the roles have %s, want %s", table, got, want)
		}
		if columns := env.Count(`SELECT count(*) FROM pg_attrdef WHERE adrelid = $1::text::regclass AND pg_get_expr(adbin, adrelid) LIKE 'nextval%'`, "semel."+table); columns > 0 {
			t.Errorf("%s has a serial column, whose sequence no role may use; make it an identity column", table)
		}
	}
	if !slices.Contains(added, "copies") || may("relay", "copies") != write || may("the worker", "salaries") != "" {
		t.Errorf("of %v, the relay has %q on copies, and the worker %q on salaries", added, may("relay", "copies"), may("the worker", "salaries"))
	}
	if may("on_call", "wakeups") != write || may("on_call", "waits") != "SELECT,UPDATE,DELETE" {
		t.Errorf("an operator has %q on wakeups and %q on waits", may("on_call", "wakeups"), may("on_call", "waits"))
	}
	if wrong := env.Count(`SELECT count(*) FROM pg_proc WHERE pronamespace = 'semel'::regnamespace
		AND (NOT has_function_privilege('the worker', oid, 'EXECUTE') OR has_function_privilege('stranger', oid, 'EXECUTE'))`); wrong > 0 {
		t.Errorf("%d functions have other grants than fail", wrong)
	}
}
