package consumer_test

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"google.golang.org/grpc"

	"github.com/semel/semel"
	"github.com/semel/semel/await"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/dedupe"
	"github.com/semel/semel/dedupe/grpckey"
	"github.com/semel/semel/dedupe/httpkey"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/internal/journal"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/internal/testing/wirefault"
	"github.com/semel/semel/tasks"
)

// These tests hold up a write of the journal with a transaction of their own, let the
// handler go on, and then decide what becomes of the write.

// headStart is how long a handler gets to do what it must not. On a slow machine a test only finds less.
const headStart = 100 * time.Millisecond

// rival opens a transaction that has run the statement.
func (r *rig) rival(statement string, args ...any) pgx.Tx {
	r.t.Helper()
	tx, err := r.Pool.Begin(r.ctx())
	must(r.t, err)
	r.t.Cleanup(func() { _ = tx.Rollback(context.Background()) })
	_, err = tx.Exec(r.ctx(), statement, args...)
	must(r.t, err)
	return tx
}

// rivalMemo is another writer, who is about to commit "theirs" as a key's memo "plan".
func (r *rig) rivalMemo(key string) pgx.Tx {
	return r.rival(`INSERT INTO semel.journal_memos (id, consumer, scope, key, hop, name, value) VALUES ($1, 'orders', '', $2, '', 'plan', '"theirs"')`,
		journal.MemoID("orders", semel.Identity{Key: key}, "plan").Arg(), key)
}

func memoOf(ctx context.Context, name, value string) (string, error) {
	return effect.Memo(ctx, name, func(context.Context) (string, error) { return value, nil })
}

// teller is a provider that answers with its input.
type teller struct{ calls sync.Map }

func (p *teller) effect() effect.Effect[string, string] {
	return effect.Effect[string, string]{Name: "tell", Timeout: 10 * time.Minute, Call: func(_ context.Context, _, in string) (string, error) {
		calls, _ := p.calls.LoadOrStore(in, new(atomic.Int32))
		calls.(*atomic.Int32).Add(1)
		return in, nil
	}}
}

func (p *teller) told(in string) int32 {
	calls, _ := p.calls.LoadOrStore(in, new(atomic.Int32))
	return calls.(*atomic.Int32).Load()
}

func errorOf[T any](_ T, err error) error { return err }

// unwaitedWorker's handler returns a text, and opens no transaction by itself.
func (r *rig) unwaitedWorker(handler func(context.Context, *longTask) (string, error), edits ...func(*consumer.Config)) *consumer.Worker {
	w := r.worker(append(edits, attemptsOf(1), leaseOf(testenv.Timeout), longEffects(new(teller).effect()))...)
	consumer.HandleLong(w, placeOrder, handler)
	return w
}

func (r *rig) wantResult(key, want string) {
	r.t.Helper()
	r.waitCount(1, `SELECT count(*) FROM semel.task_keys WHERE key = $1 AND (outcome = 'done' OR EXISTS (
		SELECT FROM semel.task_pending WHERE key = $1 AND state IN ('held', 'dead')))`, key)
	wantEqual(r.t, "the result of "+key, testenv.Value[string](r.Env, `SELECT coalesce(encode(result, 'escape'), '') FROM semel.task_keys WHERE key = $1`, key), strconv.Quote(want))
}

func TestLongNothingFollowsFromAMemoThatAnotherHasStoredFirst(t *testing.T) {
	r, provider := newRig(t), new(teller)
	tell, guarded, declined := provider.effect(), provider.effect(), provider.effect()
	guarded.LookAlike = &effect.LookAlike[string]{Exact: func(string) []string { return nil }, Window: time.Hour, ReportOnly: true}
	declined.Call = func(ctx context.Context, reference, in string) (string, error) {
		return "", errors.Join(errorOf(tell.Call(ctx, reference, in)), semel.Permanent(errBroken))
	}
	insert := func(ctx context.Context, tx pgx.Tx, plan string) error {
		_, _ = tell.Call(ctx, "", plan) // The body must not even begin.
		return errorOf(tx.Exec(ctx, `INSERT INTO orders (id) VALUES ($1)`, plan))
	}
	service := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, req *http.Request) {
		_, _ = tell.Call(req.Context(), "", req.URL.Path[1:])
	}))
	defer service.Close()
	client, err := tasks.New(tasks.Config{Pool: r.Pool})
	must(t, err)
	ledger, err := effect.NewLedger(effect.Config{Pool: r.Pool, Name: "own"})
	must(t, err)
	inbox, err := dedupe.New(dedupe.Config{Pool: r.Pool, Name: "inbox"})
	must(t, err)
	acts := map[string]func(ctx context.Context, task *longTask, plan string) error{
		"ending":     func(context.Context, *longTask, string) error { return nil },
		"call":       func(ctx context.Context, _ *longTask, plan string) error { return errorOf(tell.Do(ctx, plan, plan)) },
		"look-alike": func(ctx context.Context, _ *longTask, plan string) error { return errorOf(guarded.Do(ctx, plan, plan)) },
		"memo":       func(ctx context.Context, _ *longTask, plan string) error { return errorOf(memoOf(ctx, plan, plan)) },
		"shared memo": func(ctx context.Context, _ *longTask, plan string) error {
			return errorOf(memoOf(semel.WithKey(ctx, "shared"), plan, plan))
		},
		"wait": func(ctx context.Context, _ *longTask, plan string) error {
			return await.Sleep(ctx, plan, time.Millisecond)
		},
		"message": func(ctx context.Context, _ *longTask, plan string) error {
			return await.Emit(ctx, plan, "events.plan", plan)
		},
		"submit": func(ctx context.Context, _ *longTask, plan string) error {
			return consumer.Submit(ctx, r.JS, "events.plan", plan, plan)
		},
		"submit in a memo": func(ctx context.Context, _ *longTask, plan string) error {
			return errorOf(effect.Memo(ctx, "send", func(ctx context.Context) (bool, error) {
				return true, consumer.Submit(ctx, r.JS, "events.plan", plan+"-inside", plan)
			}))
		},
		"call of a ledger": func(ctx context.Context, _ *longTask, plan string) error {
			return errorOf(tell.Do(semel.WithKey(ledger.Context(ctx), plan), plan, plan))
		},
		"signal": func(ctx context.Context, _ *longTask, plan string) error {
			return errorOf(client.Signal(ctx, nil, "another task", plan, plan))
		},
		"request": func(ctx context.Context, _ *longTask, plan string) error {
			req, err := http.NewRequestWithContext(ctx, http.MethodPost, service.URL+"/"+plan, nil)
			if err != nil {
				return err
			}
			resp, err := new(httpkey.Transport).RoundTrip(req)
			if err != nil {
				return err
			}
			return resp.Body.Close()
		},
		"gRPC call": func(ctx context.Context, _ *longTask, plan string) error {
			send := func(ctx context.Context, method string, _, _ any, _ *grpc.ClientConn, _ ...grpc.CallOption) error {
				return errorOf(tell.Call(ctx, "", method))
			}
			return grpckey.Client{}.Intercept(ctx, plan, nil, nil, nil, send)
		},
		"transaction of an inbox": func(ctx context.Context, _ *longTask, plan string) error {
			return errorOf(dedupe.Do(semel.WithKey(ctx, plan), inbox, dedupe.Fingerprint{},
				func(ctx context.Context, tx pgx.Tx) (bool, error) { return true, insert(ctx, tx, plan) }))
		},
		"error": func(_ context.Context, _ *longTask, plan string) error {
			return map[string]error{"mine": semel.Permanent(errBroken)}[plan]
		},
		"failure": func(ctx context.Context, _ *longTask, plan string) error {
			_, _ = effect.Memo(ctx, plan, func(context.Context) (int, error) { return 0, errBroken })
			_, _ = declined.Do(ctx, plan, plan)
			return nil
		},
		"branches": func(ctx context.Context, _ *longTask, plan string) error {
			return await.Parallel(ctx,
				func(ctx context.Context) error { return errorOf(tell.Do(ctx, "left "+plan, plan)) },
				func(ctx context.Context) error { return errorOf(tell.Do(ctx, "right "+plan, plan)) })
		},
		"transaction": func(ctx context.Context, _ *longTask, plan string) error {
			return errorOf(effect.Transact(ctx, plan, func(ctx context.Context, tx pgx.Tx) (bool, error) { return true, insert(ctx, tx, plan) }))
		},
		"last transaction": func(ctx context.Context, task *longTask, plan string) error {
			tx, err := task.Tx(ctx)
			if err != nil {
				return err
			}
			return insert(ctx, tx, plan)
		},
	}
	wentOn := make(chan struct{}, 100)
	r.run(r.unwaitedWorker(func(ctx context.Context, task *longTask) (string, error) {
		plan, err := memoOf(ctx, "plan", "mine")
		if plan == "mine" {
			wentOn <- struct{}{}
			time.Sleep(headStart / 4) // So that the act does not share the memo's transaction.
		}
		if err != nil {
			return "", err
		}
		return plan, acts[task.Key](ctx, task, plan)
	}))
	for key := range acts {
		rival := r.rivalMemo(key)
		r.order(key)
		testenv.Receive(t, "the handler goes on to its "+key, wentOn)
		time.Sleep(headStart)
		must(t, rival.Commit(r.ctx()))
		r.wantResult(key, "theirs")
		wantEqual(t, "calls that follow from the lost memo, after the "+key, provider.told("mine"), 0)
	}
	r.waitIdle()
	for table, column := range map[string]string{
		"semel.journal_memos": "name", "semel.journal_effects": "label", "semel.journal_waits": "name", "semel.journal_failures": "name",
		"semel.journal_answers": "name", "orders": "id",
	} {
		r.wantCount(0, `SELECT count(*) FROM `+table+` WHERE `+column+` LIKE '%mine%'`)
	}
	wantEqual(t, "messages", len(r.Messages("EVENTS")), 3)
	r.wantNoAttemptSpent()
}

// The refusal is there before the write, so the memo and the intent may well share a transaction.
func TestLongIntentDoesNotCommitWithAMemoThatIsRefused(t *testing.T) {
	r, provider, g := newRig(t), new(teller), newGate()
	r.run(r.unwaitedWorker(func(ctx context.Context, _ *longTask) (string, error) {
		plan, err := effect.Memo(ctx, "plan", func(ctx context.Context) (string, error) { return "mine", g.pass(ctx, nil, nil) })
		if err != nil {
			return "", err
		}
		return provider.effect().Do(ctx, plan, plan)
	}))
	keys := []string{"a", "b", "c", "d", "e", "f"}
	r.order(keys...)
	g.waitEntered(t, len(keys))
	for _, key := range keys[:3] {
		must(t, r.rivalMemo(key).Commit(r.ctx()))
	}
	g.open()
	for i, key := range keys {
		r.wantResult(key, []string{"theirs", "mine"}[i/3])
	}
	wantEqual(t, "calls that follow from a task's own memo", provider.told("mine"), 3)
	wantEqual(t, "calls that follow from another's", provider.told("theirs"), 3)
	r.wantNoAttemptSpent()
}

// heldUpOutcome starts a task of two calls. It returns once the handler has gone on from the
// first, whose outcome waits for the transaction. That has made the given change to the record.
func (r *rig) heldUpOutcome(provider *teller, change string, then func(ctx context.Context)) (rival pgx.Tx, stop func()) {
	r.t.Helper()
	first, calling, wentOn := provider.effect(), newGate(), make(chan struct{}, 100)
	first.Call = func(ctx context.Context, reference, in string) (string, error) {
		_ = calling.pass(ctx, nil, nil)
		return provider.effect().Call(ctx, reference, in)
	}
	stop = r.run(r.unwaitedWorker(func(ctx context.Context, _ *longTask) (string, error) {
		answer, err := first.Do(ctx, "first", "mine")
		if err != nil {
			return "", err
		}
		wentOn <- struct{}{}
		then(ctx)
		return provider.effect().Do(ctx, "second", "after "+answer)
	}))
	r.order("o1")
	calling.waitEntered(r.t, 1)
	rival = r.rival(`UPDATE semel.journal_effects SET token = gen_random_uuid(), ` + change)
	calling.open()
	testenv.Receive(r.t, "the handler goes on", wentOn)
	time.Sleep(headStart)
	wantEqual(r.t, "calls before the first one's outcome is stored", provider.told("after mine"), 0)
	return rival, stop
}

func TestLongOutcomeThatMeetsAChangedRecord(t *testing.T) {
	t.Parallel()
	for change, answer := range map[string]string{
		`state = 'unknown'`:                   "mine",
		`state = 'failed'`:                    "mine",
		`state = 'done', output = '"theirs"'`: "theirs",
		`state = 'failed', attempt = 2`:       "", // Another's Cleanup may have removed what the call did.
	} {
		t.Run(change, func(t *testing.T) {
			r, provider := newRig(t), new(teller)
			rival, _ := r.heldUpOutcome(provider, change, func(context.Context) {})
			must(t, rival.Commit(r.ctx()))
			if answer == "" {
				r.waitCount(1, `SELECT count(*) FROM semel.journal_effects WHERE state = 'unknown'`)
				r.wantParked("o1", "held", "effect_unknown", "taken for absent")
			} else {
				r.wantResult("o1", "after "+answer)
			}
			wantEqual(t, "first calls", provider.told("mine"), 1)
			wantEqual(t, "a call follows from the run's own answer", provider.told("after mine") > 0, answer == "mine")
			r.wantNoAttemptSpent()
		})
	}
}

func TestLongIntentDoesNotCommitWithAnOutcomeThatIsRefused(t *testing.T) {
	r, provider, g := newRig(t), new(teller), newGate()
	first := provider.effect()
	first.Call = func(ctx context.Context, _, in string) (string, error) { return in, g.pass(ctx, nil, nil) }
	r.run(r.unwaitedWorker(func(ctx context.Context, _ *longTask) (string, error) {
		answer, err := first.Do(ctx, "first", "mine")
		if err != nil {
			return "", err
		}
		return provider.effect().Do(ctx, "second", "after "+answer)
	}))
	r.order("o1")
	g.waitEntered(t, 1)
	r.Exec(`UPDATE semel.journal_effects SET token = gen_random_uuid(), state = 'done', output = '"theirs"'`)
	g.open()
	r.wantResult("o1", "after theirs")
	wantEqual(t, "calls that follow from the run's own answer", provider.told("after mine"), 0)
	r.wantNoAttemptSpent()
}

func TestLongOutcomeOutlivesTheLeaseThatTheNextIntentNeeds(t *testing.T) {
	r, provider, g := newRig(t), new(teller), newGate()
	tell, ended := provider.effect(), make(chan error, 100)
	first := tell
	first.Call = func(ctx context.Context, _, in string) (string, error) { return in, g.pass(ctx, nil, nil) }
	r.run(r.unwaitedWorker(func(ctx context.Context, _ *longTask) (string, error) {
		ctx = context.WithoutCancel(ctx) // It has not been told yet.
		err := errors.Join(errorOf(first.Do(ctx, "first", "a")), errorOf(tell.Do(ctx, "second", "b")))
		ended <- err
		return "", err
	}))
	r.order("o1")
	g.waitEntered(t, 1)
	r.Exec(`UPDATE semel.task_pending SET token = gen_random_uuid(), due_at = now() + interval '1 h'`)
	g.open()
	wantError(t, testenv.Receive(t, "the handler ends", ended), "lease was lost")
	r.waitCount(1, `SELECT count(*) FROM semel.journal_effects WHERE state = 'done'`)
	r.wantCount(1, `SELECT count(*) FROM semel.journal_effects`)
	wantEqual(t, "calls with no lease", provider.told("b"), 0)
}

func TestLongShutdownWaitsForAnOutcomeThatItsHandlerHasNot(t *testing.T) {
	r, provider := newRig(t), new(teller)
	rival, stop := r.heldUpOutcome(provider, `error = ''`, func(context.Context) { panic("it ends with no further step") })
	rolledBack := make(chan error, 1)
	time.AfterFunc(headStart, func() { rolledBack <- rival.Rollback(context.Background()) })
	stop()
	r.wantCount(1, `SELECT count(*) FROM semel.journal_effects WHERE state = 'done'`)
	must(t, testenv.Receive(t, "the rival's rollback", rolledBack))
}

func TestLongMemoThatFailsStopsTheRunAndLosesNoOtherBranchsOutcome(t *testing.T) {
	r, provider, calling := newRig(t), new(teller), newGate()
	r.Exec(`ALTER TABLE semel.journal_memos ADD CHECK (value <> '"run 1"')`)
	slow := provider.effect()
	slow.Call = func(ctx context.Context, reference, in string) (string, error) {
		_ = calling.pass(ctx, nil, nil)
		return provider.effect().Call(ctx, reference, in)
	}
	var runs atomic.Int32
	r.run(r.unwaitedWorker(func(ctx context.Context, _ *longTask) (plan string, err error) {
		run := fmt.Sprint("run ", runs.Add(1))
		_ = await.Parallel(ctx,
			func(ctx context.Context) error { return errorOf(slow.Do(ctx, "slow", "slow")) },
			func(ctx context.Context) error {
				defer calling.open()
				for calling.entered.Load() == 0 && ctx.Err() == nil {
					time.Sleep(time.Millisecond)
				}
				plan, _ = memoOf(ctx, "plan", run)
				return errorOf(provider.effect().Do(ctx, plan, plan))
			})
		return plan, nil // It swallows every error.
	}))
	r.order("o1")
	r.wantResult("o1", "run 2")
	for in, want := range map[string]int32{"slow": 1, "run 1": 0, "run 2": 1} {
		wantEqual(t, "calls with "+in, provider.told(in), want)
	}
	r.wantNoAttemptSpent()
}

func TestLongUnwaitedWriteWhoseReplyIsLostCostsNoRerun(t *testing.T) {
	r, provider := newRig(t), new(teller)
	proxy, proxied := r.postgresProxy()
	var runs atomic.Int32
	r.run(r.unwaitedWorker(func(ctx context.Context, task *longTask) (string, error) {
		runs.Add(1)
		if task.Key == "memo" {
			return memoOf(ctx, "plan", "the-answer")
		}
		answering := provider.effect()
		answering.Call = func(context.Context, string, string) (string, error) { return "the-answer", nil }
		return answering.Do(ctx, "a", "")
	}, proxied))
	for _, key := range []string{"memo", "call"} {
		fault := proxy.DropCommitReply(wirefault.Match{Marker: "the-answer", Times: 1})
		r.order(key)
		r.wantResult(key, "the-answer")
		r.waitIdle()
		wantEqual(t, "commits with no reply", fault.Committed(), 1)
	}
	wantEqual(t, "runs", runs.Load(), 2)
}

func TestLongMemoIsWaitedForWhereNoIntentComesAfterIt(t *testing.T) {
	r, seen := newRig(t), make(chan string, 100)
	ask := func(ctx context.Context) (string, error) {
		plan, err := effect.Memo(ctx, "plan", func(context.Context) (string, error) {
			seen <- "made"
			return "mine", nil
		})
		seen <- plan
		return plan, err
	}
	r.run(r.unwaitedWorker(func(ctx context.Context, task *longTask) (string, error) {
		if task.Key == "sharing" {
			return ask(semel.WithKey(ctx, "another key"))
		}
		around := new(teller).effect()
		around.Call = func(ctx context.Context, _, _ string) (string, error) { return ask(ctx) }
		return around.Do(ctx, "a", "")
	}))
	ledger, err := effect.NewLedger(effect.Config{Pool: r.Pool, Name: "orders"})
	must(t, err)
	for key, start := range map[string]func(){
		"inside a call": func() { r.order("inside a call") },
		"another key":   func() { r.order("sharing") },
		"no lease":      func() { go func() { _, _ = ask(semel.WithKey(ledger.Context(t.Context()), "no lease")) }() },
	} {
		rival := r.rivalMemo(key)
		start()
		wantEqual(t, key, testenv.Receive(t, "the memo is made", seen), "made")
		must(t, rival.Commit(r.ctx()))
		wantEqual(t, key, testenv.Receive(t, "the memo returns", seen), "theirs")
	}
}

func TestLongRunGetsOnlySoFarAheadOfPostgres(t *testing.T) {
	r := newRig(t)
	var made atomic.Int32
	r.run(r.unwaitedWorker(func(ctx context.Context, _ *longTask) (string, error) {
		plan, err := memoOf(ctx, "plan", "mine")
		for n := 0; n < 100 && err == nil; n++ {
			made.Add(1)
			_, err = memoOf(ctx, strconv.Itoa(n), plan)
		}
		return plan, err
	}))
	rival := r.rivalMemo("o1")
	r.order("o1")
	testenv.Eventually(t, "the handler goes on", func() bool { return made.Load() >= 32 })
	time.Sleep(headStart)
	wantEqual(t, "memos after the one that is held up", made.Load(), 32)
	must(t, rival.Rollback(r.ctx()))
	r.wantResult("o1", "mine")
	r.wantCount(101, `SELECT count(*) FROM semel.journal_memos`)
}
