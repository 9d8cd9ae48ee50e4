package migrations_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/migrations"
)

var must = testenv.Must

func inSchema(sql string) string { return strings.ReplaceAll(sql, "{schema}", `"semel"`) }

// atVersion gives env the schema of an earlier release.
func atVersion(t *testing.T, env *testenv.Env, last int) *testenv.Env {
	script := migrations.Bootstrap
	for version := 1; version <= last; version++ {
		sql, err := migrations.VersionSQL(version)
		must(t, err)
		script += sql + fmt.Sprintf(`INSERT INTO {schema}.migrations (version) VALUES (%d);`, version)
	}
	env.Exec(inSchema(script))
	return env
}

func TestMigrationRefusesWhileACopyIsAlive(t *testing.T) {
	t.Parallel()
	env := atVersion(t, testenv.New(t), 2)
	env.Exec(`INSERT INTO semel.copies VALUES (gen_random_uuid(), 'worker', 'orders', 'v2', 2, 'web-1', 41, now(), now() + interval '1 hour')`)
	before := testenv.Value[string](env, describe)
	wantError(t, migrations.Up(t.Context(), env.Pool, ""), "worker orders on web-1 (process 41)")
	if testenv.Value[string](env, describe) != before {
		t.Error("the schema has changed")
	}
	env.Exec(`UPDATE semel.copies SET alive_until = now()`)
	wantUp(t, env.Pool, "")
}

// A released program that is not listed as a copy must find none of its tables.
func TestNoTableKeepsTheNameThatAReleaseKnows(t *testing.T) {
	t.Parallel()
	env := atVersion(t, testenv.New(t), 2)
	const names = `SELECT array_agg(relname::text) FROM pg_class WHERE relnamespace = 'semel'::regnamespace AND relkind IN ('r', 'v')`
	old := testenv.Value[[]string](env, names)
	wantUp(t, env.Pool, "")
	if kept := testenv.Value[[]string](env, names+` AND relname = ANY ($1)`, old); !slices.Equal(kept, []string{"migrations"}) {
		t.Errorf("these have kept their names: %v", kept)
	}
	if n := env.Count(`SELECT count(*) FROM pg_proc WHERE pronamespace = 'semel'::regnamespace AND prosecdef`); n > 0 {
		t.Errorf("%d functions run with their owner's rights", n)
	}
}

func TestAnUpgradeRewritesAndIndexesNoTableThatCanBeLarge(t *testing.T) {
	t.Parallel()
	env := atVersion(t, testenv.New(t), 1)
	large := testenv.Value[string](env, `SELECT '{semel.keys, semel.effects, semel.memos, semel.attempts, semel.outbox_sent}'::regclass[]::oid[]::text`)
	const storage = `SELECT string_agg(concat_ws(' ', oid, relfilenode, (SELECT count(*) FROM pg_index WHERE indrelid = c.oid)), ', ' ORDER BY oid)
		FROM pg_class c WHERE oid = ANY ($1::text::oid[])`
	before := testenv.Value[string](env, storage, large)
	must(t, migrations.Up(t.Context(), env.Pool, ""))
	if after := testenv.Value[string](env, storage, large); after != before {
		t.Errorf("files and index counts were\n%s\nand are\n%s", before, after)
	}
}

func TestGrantsReachNewTablesAndFunctions(t *testing.T) {
	t.Parallel()
	env := atVersion(t, testenv.NewPrivate(t), 1) // A role belongs to the whole server.
	const tables = `FROM pg_class WHERE relnamespace = 'semel'::regnamespace AND relkind = 'r'`
	old := testenv.Value[string](env, `SELECT array_agg(oid)::text `+tables)
	env.Exec(`CREATE ROLE "the worker"; CREATE ROLE reader; CREATE ROLE relay; CREATE ROLE stranger; CREATE ROLE by_default; CREATE ROLE first_owner;
		GRANT SELECT, INSERT, UPDATE, DELETE ON semel.pending TO "the worker";
		GRANT SELECT ON ALL TABLES IN SCHEMA semel TO reader WITH GRANT OPTION;
		GRANT SELECT, UPDATE, DELETE ON semel.outbox TO relay;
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
	added := testenv.Value[[]string](env, `SELECT array_agg(relname::text) `+tables+` AND oid <> ALL ($1::text::oid[]) AND relname <> 'salaries'`, old)
	for _, table := range added {
		got := fmt.Sprintf("%q", []string{may("the worker", table), may("first_owner", table), may("reader", table), may("by_default", table), may("stranger", table)})
		if want := fmt.Sprintf("%q", []string{write, write, "SELECT,SELECT WITH GRANT OPTION", "SELECT", ""}); got != want {
			t.Errorf("on %s the roles have %s, want %s", table, got, want)
		}
		if columns := env.Count(`SELECT count(*) FROM pg_attrdef WHERE adrelid = $1::text::regclass AND pg_get_expr(adbin, adrelid) LIKE 'nextval%'`, "semel."+table); columns > 0 {
			t.Errorf("%s has a serial column, whose sequence no role may use; make it an identity column", table)
		}
	}
	if !slices.Contains(added, "upkeep_copies") || may("relay", "upkeep_copies") != "SELECT,UPDATE,DELETE" || may("the worker", "salaries") != "" {
		t.Errorf("of %v, the relay has %q on copies, and the worker %q on salaries", added, may("relay", "upkeep_copies"), may("the worker", "salaries"))
	}
	if may("relay", "relay_outbox") != write || may("relay", "relay_logs") != "SELECT,UPDATE,DELETE" {
		t.Errorf("a relay cannot take over a log: it has %q on the outbox and %q on logs", may("relay", "relay_outbox"), may("relay", "relay_logs"))
	}
	if may("relay", "recovery_losses") != "SELECT" || may("relay", "task_routes") != "SELECT" || may("relay", "task_keys") != "" {
		t.Errorf("a relay has %q on losses, %q on routes and %q on all of the keys", may("relay", "recovery_losses"), may("relay", "task_routes"), may("relay", "task_keys"))
	}
	if may("on_call", "journal_wakeups") != write || may("on_call", "journal_waits") != "SELECT,UPDATE,DELETE" {
		t.Errorf("an operator has %q on wakeups and %q on waits", may("on_call", "journal_wakeups"), may("on_call", "journal_waits"))
	}
	if wrong := env.Count(`SELECT count(*) FROM pg_proc WHERE pronamespace = 'semel'::regnamespace
		AND (NOT has_function_privilege('the worker', oid, 'EXECUTE') OR has_function_privilege('stranger', oid, 'EXECUTE') <> (proname = 'require_version'))`); wrong > 0 {
		t.Errorf("%d functions have other grants than fail", wrong)
	}
}
