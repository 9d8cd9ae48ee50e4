package consumer_test

import (
	"context"
	"errors"
	"math"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/dedupe"
	"github.com/semel/semel/dedupe/httpkey"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/outbox"
	"github.com/semel/semel/tasks"
)

// doors is one write through each API that needs no worker.
func (r *rig) doors() map[string]func(ctx context.Context) error {
	logger := testenv.Logger(r.t)
	inbox, err := dedupe.New(dedupe.Config{Pool: r.Pool, Name: "inbox", Logger: logger})
	must(r.t, err)
	box, err := outbox.New(outbox.Config{Name: "box"})
	must(r.t, err)
	ledger, err := effect.NewLedger(effect.Config{Pool: r.Pool, Name: "ledger", Logger: logger})
	must(r.t, err)
	client, err := tasks.New(tasks.Config{Pool: r.Pool})
	must(r.t, err)
	keys, err := httpkey.New(httpkey.Config{Pool: r.Pool, Name: "api", Logger: logger, Scope: func(*http.Request) (string, error) { return "", nil }})
	must(r.t, err)
	inTx := func(write func(context.Context, pgx.Tx) error) func(context.Context) error {
		return func(ctx context.Context) error {
			return pgx.BeginFunc(ctx, r.Pool, func(tx pgx.Tx) error { return write(ctx, tx) })
		}
	}
	signal := func(ctx context.Context, tx pgx.Tx) error {
		_, err := client.Signal(ctx, tx, semel.FromContext(ctx).Key, "approval", true)
		return err
	}
	return map[string]func(context.Context) error{
		"Do": func(ctx context.Context) error {
			_, err := dedupe.Do(ctx, inbox, dedupe.Fingerprint{}, func(context.Context, pgx.Tx) (int, error) { return 1, nil })
			return err
		},
		"Claim": inTx(func(ctx context.Context, tx pgx.Tx) error {
			_, err := inbox.Claim(ctx, tx, dedupe.Fingerprint{})
			return err
		}),
		"Enqueue": inTx(func(ctx context.Context, tx pgx.Tx) error { return box.Enqueue(ctx, tx, "events.x", "k", 1) }),
		"Ledger": func(ctx context.Context) error {
			_, err := new(longBank).blind().Do(ledger.Context(ctx), "card", 1)
			return err
		},
		"Signal":                  func(ctx context.Context) error { return signal(ctx, nil) },
		"Signal in a transaction": inTx(signal),
		"httpkey": func(ctx context.Context) error {
			request, answer := httptest.NewRequestWithContext(r.ctx(), http.MethodPost, "/", nil), httptest.NewRecorder()
			request.Header.Set("Idempotency-Key", semel.FromContext(ctx).Key)
			keys.Wrap(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {})).ServeHTTP(answer, request)
			if answer.Code != http.StatusOK {
				return errors.New(answer.Body.String())
			}
			return nil
		},
	}
}

func TestEveryCommitWaitsForTheDisk(t *testing.T) {
	t.Parallel()
	for _, mode := range []string{"cache_statement", "exec"} {
		t.Run(mode, func(t *testing.T) {
			r := newRig(t)
			commits := r.WatchCommits()
			r.Pool = testenv.Pool(t, r.DatabaseURL+"&synchronous_commit=off&default_query_exec_mode="+mode)
			for name, write := range r.doors() {
				must(t, write(semel.WithKey(r.ctx(), strings.ReplaceAll(name, " ", "-"))))
			}
			w := each.handle(r.worker(), placeThen(func(ctx context.Context, tx pgx.Tx, _ *orderTask) error {
				_, err := tx.Exec(ctx, `SET LOCAL synchronous_commit = off`)
				return err
			}))
			consumer.HandleLong(w, "tasks.pay", func(ctx context.Context, _ *consumer.LongTask[int]) (string, error) {
				return new(longBank).blind().Do(ctx, "card", 1)
			})
			r.order("o")
			r.submit("tasks.pay", "p", 1)
			r.submit("tasks.pay", "undecodable", "text")
			r.run(w)
			r.waitIdle()
			r.waitCount(1, `SELECT least(count(*), 1) FROM semel.relay_logs`)
			commits("task_keys", "task_pending", "journal_effects", "journal_answers", "relay_outbox", "relay_outbox_sent", "relay_logs")
			wantEqual(t, "the session's own setting", testenv.Value[string](r.Env, `SHOW synchronous_commit`), "off")
		})
	}
}

func TestProgramsWithNoWorkerRefuseAnotherVersionOfTheSchema(t *testing.T) {
	r := newRig(t)
	doors := r.doors()
	for _, write := range doors { // They were running before the migration.
		must(t, write(semel.WithKey(r.ctx(), "before")))
	}
	refused := func(cause string) {
		for name, write := range doors {
			if err := write(semel.WithKey(r.ctx(), "after")); name != "httpkey" {
				wantError(t, err, cause)
			} else if err == nil {
				t.Error("the request was served")
			}
		}
	}
	r.Exec(`INSERT INTO semel.migrations (version) VALUES (99)`)
	refused("schema semel is at version 99")
	r.wantCount(0, `SELECT count(*) FROM semel.task_keys WHERE key = 'after'`)
	r.Exec(`DROP SCHEMA semel CASCADE`)
	r.Pool.Reset()
	refused("semel migrate")
}

func TestStatementThatFailsWithAnOutagesCodeSpendsItsAttempt(t *testing.T) {
	r := newRig(t)
	r.Pool = testenv.Pool(t, r.DatabaseURL+"&default_query_exec_mode=exec")
	statements := map[string]string{
		"08P01": `SELECT $1::int`,
		"26000": `EXECUTE missing`,
		"58P01": `SELECT pg_read_file('missing')`,
	}
	r.run(each.handle(r.worker(attemptsOf(1)), func(ctx context.Context, tx pgx.Tx, task *orderTask) error {
		rows, _ := tx.Query(ctx, statements[task.Key])
		rows.Close()
		return rows.Err()
	}))
	for code := range statements {
		r.order(code)
		wantEqual(t, "attempts", r.wantParked(code, "dead", "failed", code).Attempts, 1)
	}
}

func TestLargestDurationsDoNotWrap(t *testing.T) {
	r := newRig(t)
	const largest = time.Duration(math.MaxInt64)
	w := r.worker(func(cfg *consumer.Config) {
		cfg.MinBackoff, cfg.MaxBackoff, cfg.Retention, cfg.NoHandlerGrace, cfg.KeepSent = largest, largest, largest, largest, largest
	})
	r.run(each.handle(w, func(_ context.Context, _ pgx.Tx, task *orderTask) error {
		switch task.Key {
		case "snooze":
			return semel.Snooze(largest)
		case "retry-after":
			return semel.RetryAfter(largest, errBroken)
		}
		return errBroken
	}))
	r.order(append(orderIDs(20), "snooze", "retry-after")...)
	r.waitCount(22, `SELECT count(*) FROM semel.task_pending WHERE due_at > now() + interval '30 years' AND attempts <= 1`)
}

func TestEachConsumerKeepsItsSentMessagesForItsOwnTime(t *testing.T) {
	r := newRig(t)
	r.Exec(`INSERT INTO semel.relay_outbox_sent (id, seq, created_at, sent_at, stream_seq, unverified, stream, consumer, scope, key, hop, parent, subject, envelope, payload)
		SELECT gen_random_uuid(), 1, now() - age, now() - age, 1, false, 'S', sender, '', sender || ' ' || age, '', '', 's', '', ''
		FROM unnest('{orders,archive,plain}'::text[]) sender, unnest('{1 hour,2 days,9 days}'::interval[]) age`)
	archive := r.worker(func(cfg *consumer.Config) { cfg.Name, cfg.KeepSent, cfg.DisableRelay = "archive", 7*24*time.Hour, true })
	consumer.Handle(archive, "tasks.archive", doNothing[order])
	r.run(archive)
	r.waitHealthy(archive)
	r.run(each.handle(r.worker(func(cfg *consumer.Config) { cfg.KeepSent = time.Millisecond }), place))
	r.waitCount(3, `SELECT count(*) FROM semel.relay_sent`)
	r.WantRows(`SELECT key FROM semel.relay_sent ORDER BY 1`, "archive 01:00:00", "archive 2 days", "plain 01:00:00")
}

func TestEffectWhoseUndoTheWorkerWouldNotFindIsNotCalled(t *testing.T) {
	r := newRig(t)
	var bank longBank
	charge, withoutUndo := bank.blind(), bank.blind()
	withoutUndo.Undo = nil
	for key, listed := range map[string][]effect.Declared{"unlisted": nil, "listed-without-undo": {withoutUndo}} {
		stop := r.run(r.longWorker(longCalling(charge, "a"), longEffects(listed...)))
		r.order(key)
		r.wantParked(key, "dead", "permanent", "Config.Effects")
		stop()
	}
	wantEqual(t, "calls", bank.calls.Load(), 0)
}
