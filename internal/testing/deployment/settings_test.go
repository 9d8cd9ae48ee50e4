package deployment_test

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/semel/semel/admin"
	"github.com/semel/semel/internal/message"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/migrations"
)

// oddSession returns a site whose sessions have unusual settings, in one of pgx's query modes.
func oddSession(t *testing.T, mode string, settings map[string]string) *site {
	env := testenv.New(t)
	s := newSite(t, env)
	config := env.Pool.Config()
	parsed, err := pgx.ParseConfig(env.DatabaseURL + "&default_query_exec_mode=" + mode)
	must(t, err)
	config.ConnConfig.DefaultQueryExecMode = parsed.DefaultQueryExecMode
	for name, value := range settings {
		config.ConnConfig.RuntimeParams[name] = value
	}
	s.pool, err = pgxpool.NewWithConfig(t.Context(), config)
	must(t, err)
	t.Cleanup(s.pool.Close)
	return s
}

func TestNoSessionSettingMatters(t *testing.T) {
	t.Parallel()
	for mode, intervals := range map[string]string{
		"cache_statement": "postgres_verbose", "cache_describe": "iso_8601", "describe_exec": "sql_standard",
		"exec": "iso_8601", "simple_protocol": "sql_standard",
	} {
		t.Run(mode, func(t *testing.T) {
			t.Parallel()
			settings := map[string]string{
				"IntervalStyle": intervals, "DateStyle": "German, DMY", "TimeZone": "Asia/Kathmandu", "bytea_output": "escape",
				"array_nulls": "off", "transform_null_equals": "on", "extra_float_digits": "-15", "quote_all_identifiers": "on",
				"search_path": "nowhere,public", "default_transaction_isolation": "repeatable read",
			}
			if mode != "simple_protocol" { // pgx itself refuses that pair.
				settings["standard_conforming_strings"] = "off"
			}
			s := oddSession(t, mode, settings)
			must(t, migrations.Up(t.Context(), s.pool, ""))
			s.exercise()

			a, err := admin.New(admin.Config{Pool: s.pool, JetStream: s.JS})
			must(t, err)
			status, err := a.Status(t.Context())
			must(t, err)
			if off := time.Since(status.At).Abs(); off > 5*time.Minute {
				t.Errorf("Postgres's time was read %s off", off)
			}
			_, err = a.Doctor(t.Context())
			must(t, err)
			_, err = a.Inspect(t.Context(), "", "k")
			must(t, err)
		})
	}
}

func TestUsersTransactionKeepsItsFormats(t *testing.T) {
	t.Parallel()
	s := oddSession(t, "exec", map[string]string{"IntervalStyle": "iso_8601", "DateStyle": "SQL, DMY", "bytea_output": "escape"})
	must(t, migrations.Up(t.Context(), s.pool, ""))
	tables, err := pg.New(s.pool, "")
	must(t, err)
	must(t, pgx.BeginFunc(t.Context(), s.pool, func(tx pgx.Tx) error {
		b := tables.NewBatch()
		message.Enqueue(b, []*message.Outgoing{{ID: message.NewMessageID()}})
		must(t, b.SendOn(t.Context(), tx))
		var got string
		err := tx.QueryRow(t.Context(), `SELECT concat_ws(' ', interval '1 s', date '2001-02-03', 'a'::bytea)`).Scan(&got)
		if want := "PT1S 03/02/2001 a"; got != want {
			return fmt.Errorf("the user's statement gave %q, want %q: %w", got, want, err)
		}
		return nil
	}))
}

func TestRolesTimeoutsDoNotEndSemelsOwnStatements(t *testing.T) {
	t.Parallel()
	const timeout = "1s"
	s := oddSession(t, "exec", map[string]string{"statement_timeout": timeout, "lock_timeout": timeout})
	must(t, migrations.Up(t.Context(), s.Pool, ""))
	tables, err := pg.New(s.pool, "")
	must(t, err)
	blocker, err := s.Pool.Begin(t.Context())
	must(t, err)
	defer blocker.Rollback(context.Background())
	_, err = blocker.Exec(t.Context(), `LOCK semel.task_consumers`)
	must(t, err)
	done := make(chan error, 2)
	go func() { done <- schema.Register(t.Context(), tables, schema.Consumer{Name: "shop"}) }()
	go func() { _, err := schema.ReadConsumers(t.Context(), tables); done <- err }()
	s.await("both to outlast the timeout", func() bool {
		return len(done) > 0 || s.Count(`SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()
			AND wait_event_type = 'Lock' AND now() - query_start > interval '1.2 s'`) == 2
	})
	must(t, blocker.Rollback(t.Context()))
	must(t, <-done)
	must(t, <-done)
}
