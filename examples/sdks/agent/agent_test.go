package main

import (
	"fmt"
	"testing"

	"github.com/semel/semel/internal/dev/process"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/migrations"
	"github.com/semel/semel/tasks"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func TestEachOrderIsRefundedOnceThroughKillsAndAnApproval(t *testing.T) {
	env, program := testenv.New(t), testenv.Build(t, ".")
	if err := migrations.Up(t.Context(), env.Pool, ""); err != nil {
		t.Fatal(err)
	}
	start := func(ticket string) *process.Process {
		return testenv.Start(t, process.Options{Path: program, Args: []string{"-ticket", ticket, "-lease", "1s"}, Env: env.Environ()})
	}
	await := func(n int, from string) {
		testenv.Eventually(t, fmt.Sprint(n, " rows in ", from), func() bool { return env.Count(`SELECT count(*) FROM `+from) >= n })
	}

	// The first copy dies with a refund's intent committed, and the shop's insert blocked.
	env.Exec(shopTables)
	blocker, err := env.Pool.Begin(t.Context())
	if err == nil {
		_, err = blocker.Exec(t.Context(), `LOCK refunds`)
	}
	if err != nil {
		t.Fatal(err)
	}
	first := start("a")
	await(2, `semel.journal_effects`)
	first.Kill()
	_ = blocker.Rollback(t.Context())

	copies := []*process.Process{start("a"), start("b")}
	await(2, `semel.task_pending WHERE state = 'waiting'`)
	await(4, `closed_cases`)
	if n := env.Count(`SELECT count(*) FROM refunds WHERE order_id LIKE '%desk'`); n > 0 {
		t.Fatal("a large refund was made with no approval")
	}
	client, err := tasks.New(tasks.Config{Pool: env.Pool})
	if err != nil {
		t.Fatal(err)
	}
	for key, approved := range map[string]bool{"a-desk": true, "b-desk": false} {
		if _, err := client.Signal(t.Context(), nil, key, "approval", map[string]bool{"approved": approved}); err != nil {
			t.Fatal(err)
		}
	}
	await(6, `closed_cases`)
	testenv.Drain(t, copies...)

	const all = "a-desk a-lamp a-rug b-desk b-lamp b-rug"
	for table, want := range map[string]string{"refunds": "a-desk a-lamp a-rug b-lamp b-rug", "emails": all, "closed_cases": all} {
		if got := testenv.Value[string](env, `SELECT string_agg(order_id, ' ' ORDER BY order_id) FROM `+table); got != want {
			t.Errorf("%s: got %s, want %s", table, got, want)
		}
	}
}
