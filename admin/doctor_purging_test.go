package admin_test

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/admin"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/migrations"
)

func TestDoctorNamesAnOldTransaction(t *testing.T) {
	t.Parallel()
	env := testenv.NewPrivate(t) // A transaction in any database can hold vacuum back.
	testenv.Must(t, migrations.Up(t.Context(), env.Pool, ""))
	a, err := admin.New(admin.Config{Pool: env.Pool})
	testenv.Must(t, err)
	finding := func() admin.Finding {
		findings, err := a.Doctor(t.Context())
		testenv.Must(t, err)
		return findings[slices.IndexFunc(findings, func(f admin.Finding) bool { return f.Check == "old_transaction" })]
	}
	for _, holding := range []string{`BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1`, `BEGIN; SELECT pg_current_xact_id()`} {
		conn, err := pgx.Connect(t.Context(), env.DatabaseURL)
		testenv.Must(t, err)
		_, err = conn.Exec(t.Context(), `SET application_name = 'report'`)
		testenv.Must(t, err)
		_, err = conn.Exec(t.Context(), holding)
		testenv.Must(t, err)
		if f := finding(); f.Severity != admin.OK {
			t.Errorf("a young transaction gives %+v", f)
		}

		// As if a worker had counted tasks ten minutes ago, after the transaction began.
		env.Exec(`SELECT pg_current_xact_id()`)
		env.Exec(`INSERT INTO semel.task_activity VALUES ('orders', now() - interval '10 min', 1, 0, 0)`)
		f, pid := finding(), fmt.Sprint(conn.PgConn().PID())
		if f.Severity != admin.Warning || !strings.Contains(f.Message, "session "+pid) || !strings.Contains(f.Message, `"report"`) {
			t.Errorf("an old transaction gives %+v", f)
		}
		testenv.Must(t, conn.Close(context.Background()))
		testenv.Eventually(t, "doctor to be content", func() bool { return finding().Severity == admin.OK })
	}
}
