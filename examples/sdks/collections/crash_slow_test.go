//go:build deployment

package main

import (
	"encoding/json"
	"fmt"
	"os"
	"testing"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/eino"
	"github.com/semel/semel/internal/dev/process"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/outbox"
	"github.com/semel/semel/semeltest"
	"github.com/semel/semel/tasks"
)

func TestTheAgentPassesTheCrashDrill(t *testing.T) {
	t.Parallel()
	semeltest.Drill(t, func(env *semeltest.Env) func() error {
		setUp(env)
		env.Exec(`INSERT INTO invoices VALUES (1, 90000, 'collecting')`)
		env.Submit(collectSubject, "invoice-1", Invoice{ID: 1, Cents: 90_000})
		for range 2 { // After a failed charge the model asks for another, which needs its own approval.
			env.Then(func() {
				for _, request := range semeltest.Emitted[eino.Request](env, approvalSubject) {
					env.Signal(request.Key, request.Signal, eino.Verdict{Approved: true})
				}
			})
		}
		return func() error {
			paid := env.Count(`SELECT count(*) FROM invoices WHERE status = 'paid'`)
			if held, wrong := env.Count(heldForMail), env.Count(wrong); paid+held != 1 || wrong > 0 {
				return fmt.Errorf("%d paid, %d held for a mail, and %d things done twice or left out", paid, held, wrong)
			}
			return nil
		}
	})
}

// heldForMail counts the one kind of hold that is right: nobody can tell whether a mail has gone.
const heldForMail = `SELECT count(*) FROM semel.task_pending p WHERE state = 'held' AND EXISTS (
	SELECT FROM semel.journal_effects e WHERE e.key = p.key AND e.name = 'send_mail' AND e.state IN ('calling', 'unknown'))`

func TestTwentyKillsDoubleNothing(t *testing.T) {
	t.Parallel()
	env := testenv.NewMigrated(t)
	program, err := os.Executable()
	testenv.Must(t, err)
	env.Exec(tables + providerTables)
	start := func() *process.Process {
		return testenv.Start(t, process.Options{Path: program, Args: []string{"-lease", "1s", "-cron", "@every 1s"}, Env: append(env.Environ(), asProgram+"=1")})
	}
	out, err := outbox.New(outbox.Config{Name: "test"})
	testenv.Must(t, err)
	for kill := range 20 {
		// Each copy has a new invoice, so that it need not wait for the lease of the one before.
		invoice := Invoice{ID: 10 + kill, Cents: 100}
		env.Exec(`INSERT INTO invoices VALUES ($1, $2, 'collecting')`, invoice.ID, invoice.Cents)
		testenv.Must(t, pgx.BeginFunc(t.Context(), env.Pool, func(tx pgx.Tx) error {
			return out.Enqueue(t.Context(), tx, collectSubject, fmt.Sprint("invoice-", invoice.ID), invoice)
		}))
		// It dies as a provider has acted and not yet answered, or as a note has committed.
		rows := `SELECT count(*) FROM ` + []string{"charges", "mails", "charges", "notes"}[kill%4]
		before, worker := env.Count(rows), start()
		testenv.Eventually(t, "more from "+rows, func() bool {
			testenv.Must(t, worker.Alive())
			return env.Count(rows) > before
		})
		worker.Kill()
	}

	worker := start()
	client, err := tasks.New(tasks.Config{Pool: env.Pool})
	testenv.Must(t, err)
	const paid = `SELECT count(*) FROM invoices WHERE status = 'paid'`
	testenv.Eventually(t, "every invoice is paid, or held for its mail", func() bool {
		for _, message := range env.Messages("TASKS") {
			if message.Subject == approvalSubject {
				var request eino.Request
				testenv.Must(t, json.Unmarshal(message.Data, &request))
				_, err := client.Signal(t.Context(), nil, request.Key, request.Signal, eino.Verdict{Approved: true})
				testenv.Must(t, err)
			}
		}
		return env.Count(paid)+env.Count(heldForMail) == 20+3
	})
	testenv.Drain(t, worker)

	resent := env.Count(`SELECT count(*) FROM semel.journal_effects WHERE name = 'charge_card' AND attempt > 1`)
	reworded := env.Count(`SELECT count(*) FROM mails WHERE invoice_id % 3 = 0`)
	t.Logf("%d paid, %d held for a mail, %d charges sent again, %d mails in other words", env.Count(paid), env.Count(heldForMail), resent, reworded)
	if n := env.Count(wrong); n > 0 {
		t.Errorf("%d things were done twice or left out", n)
	}
	if resent == 0 || reworded == 0 {
		t.Error("no kill met a charge, or no mail was tried in other words, so this has shown nothing")
	}
}
