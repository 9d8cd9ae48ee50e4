package main

import (
	"os"
	"testing"
	"time"

	"github.com/semel/semel/consumer"
	"github.com/semel/semel/eino"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/semeltest"
	"github.com/semel/semel/tasks"
)

// asProgram is the variable that makes the test's binary the example itself, which saves a build.
const asProgram = "COLLECTIONS_MAIN"

func TestMain(m *testing.M) {
	if os.Getenv(asProgram) != "" {
		main()
		return
	}
	testenv.MainForSemeltest(m)
}

// wrong finds the invoices for which something was done twice, or that are paid and lack something.
const wrong = `SELECT count(*) FROM invoices i, LATERAL (VALUES
	((SELECT count(*) FROM notes WHERE invoice_id = i.id)),
	((SELECT count(*) FROM mails WHERE invoice_id = i.id)),
	((SELECT count(*) FROM charges WHERE invoice_id = i.id))) done (times)
WHERE times > 1 OR status = 'paid' AND times = 0`

func setUp(env *semeltest.Env) {
	env.Exec(tables + providerTables)
	model := new(scriptedModel)
	env.Worker("collections", func(cfg consumer.Config) (*consumer.Worker, error) {
		cfg.Lease /= 3 // Each of the drill's rounds waits for one to run out.
		w, err := consumer.New(cfg)
		if err != nil {
			return nil, err
		}
		handle(w, model, providers{pool: env.Pool})
		return w, nil
	})
}

func TestATickCollectsTheInvoicesThatNobodyRefuses(t *testing.T) {
	t.Parallel()
	env := semeltest.New(t)
	setUp(env)
	env.Exec(samples)
	env.Schedule(tasks.Schedule{Name: "overdue", Cron: "@daily", Subject: findSubject, Payload: struct{}{}})
	env.Advance(48 * time.Hour)
	env.Run()
	requests := semeltest.Emitted[eino.Request](env, approvalSubject)
	if notes := env.Count(`SELECT count(*) FROM notes`); len(requests) != 1 || notes != 3 {
		t.Fatalf("%d approvals were asked for, and %d notes show meanwhile; parked: %v", len(requests), notes, env.Parked())
	}
	env.Signal(requests[0].Key, requests[0].Signal, eino.Verdict{})
	env.Run()
	right := env.Count(`SELECT count(*) FROM invoices WHERE (id, status) IN ((1, 'paid'), (2, 'unpaid'), (3, 'paid'))`)
	if charges := env.Count(`SELECT count(*) FROM charges`); right != 3 || charges != 2 || env.Count(wrong) > 0 {
		t.Errorf("%d invoices have the right status, after %d charges; parked: %v", right, charges, env.Parked())
	}
}
