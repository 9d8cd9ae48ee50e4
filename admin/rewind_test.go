package admin_test

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/semel/semel"
	"github.com/semel/semel/admin"
	"github.com/semel/semel/await"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/internal/testing/testenv"
)

func from(key, step string) admin.Request {
	return admin.Request{Action: admin.Redrive, Filter: admin.Filter{Key: key}, From: step}
}

// agent is a desk with one long task, "t", whose handler a test can mend.
type agent struct {
	desk
	mended *atomic.Bool
}

func newAgent(t *testing.T) agent { return agent{newDesk(t), new(atomic.Bool)} }

var errBadPlan = semel.Permanent(errors.New("the plan is no good"))

// start returns once the task is dead.
func (a agent) start(handler func(ctx context.Context) error) {
	a.run(handler)
	a.parked("dead", "permanent")
}

func (a agent) run(handler func(ctx context.Context) error) {
	w := a.worker(a.Config("agent"))
	consumer.HandleLong(w, "tasks.agent.run", func(ctx context.Context, _ *consumer.LongTask[int]) (int, error) {
		if err := handler(ctx); err != nil || a.mended.Load() {
			return 0, err
		}
		return 0, errBadPlan
	})
	a.Run(a.t.Context(), w)
	a.submit("tasks.agent.run", "t")
}

func (a agent) parked(state, reason string) {
	a.t.Helper()
	a.await(1, `SELECT count(*) FROM semel.task_pending WHERE state = $1 AND reason = $2`, state, reason)
}

// pay makes a call that the provider's books keep. Those labelled "primary" fail until the task is mended.
func (a agent) pay(ctx context.Context, label string) error {
	_, err := effect.Effect[string, int]{Name: "pay", Call: func(ctx context.Context, _, label string) (int, error) {
		if label == "primary" && !a.mended.Load() {
			return 0, semel.Definite(errors.New("<b>down</b>\x1b[2J"))
		}
		_, err := a.Pool.Exec(ctx, `INSERT INTO charges VALUES (clock_timestamp(), $1)`, label)
		return 0, err
	}}.Do(ctx, label, label)
	return err
}

// ask is a model, which says "train" until its prompt is mended.
func (a agent) ask(ctx context.Context, name string) (string, error) {
	return effect.Memo(ctx, name, func(context.Context) (string, error) {
		if a.mended.Load() {
			return "bus", nil
		}
		return "train", nil
	})
}

// endsHavingPaid waits for the task, and requires what the provider's books have.
func (a agent) endsHavingPaid(want string) {
	a.t.Helper()
	a.await(1, `SELECT count(*) FROM semel.task_keys WHERE key = 't' AND outcome = 'done'`)
	if got := testenv.Value[string](a.Env, `SELECT string_agg(id, ' ' ORDER BY key::timestamptz) FROM charges`); got != want {
		a.t.Fatalf("the provider has %q, want %q", got, want)
	}
}

func (a agent) refuses(step, want string) {
	a.t.Helper()
	for _, dryRun := range []bool{true, false} {
		request := from("t", step)
		request.DryRun = dryRun
		if got := a.do(request, 0, 1).Targets[0].Skipped; !strings.Contains(got, want) {
			a.t.Errorf("a redrive from %q is skipped since %q, want %q", step, got, want)
		}
	}
}

func TestARedriveFromAMendedPromptAsksAgain(t *testing.T) {
	a := newAgent(t)
	a.start(func(ctx context.Context) error {
		before, _ := a.ask(ctx, "before")
		_ = a.pay(ctx, "first "+before)
		plan, _ := a.ask(ctx, "plan")
		return errors.Join(a.pay(ctx, "fee"), a.pay(ctx, plan), await.Emit(ctx, plan, "events.planned", plan))
	})
	a.refuses("plot", `no step "plot", only: memo before, effect pay (first train), memo plan, effect pay (fee), effect pay (train), emit train`)
	a.refuses("pay", "one of: effect pay (first train), effect pay (fee), effect pay (train)")
	if _, err := a.Do(t.Context(), admin.Request{Action: admin.Discard, All: true, From: "plan", Actor: "tester"}); !errors.Is(err, admin.ErrInvalid) {
		t.Fatalf("a discard from a step gave %v", err)
	}

	a.mended.Store(true)
	request := from("t", "plan")
	request.DryRun = true
	r := a.do(request, 1, 0).Targets[0].Rewind
	if got := fmt.Sprint(r.Forgotten, r.Standing); got != "[memo plan] [effect pay (fee) effect pay (train) emit train]" {
		t.Fatalf("the preview is %s", got)
	}
	a.require(2, `SELECT count(*) FROM semel.journal_memos`)
	a.do(from("t", "plan"), 1, 0)
	a.endsHavingPaid("first train fee train bus")
	a.require(1, `SELECT count(*) FROM semel.admin_audit WHERE detail LIKE '%from memo plan, forgetting 1 memo%stand: effect pay (fee), effect pay (train)%'`)
}

func TestARedriveFromAnOldEffectLetsANewOneGoFirst(t *testing.T) {
	a := newAgent(t)
	a.start(func(ctx context.Context) error {
		if a.mended.Load() {
			if err := a.pay(ctx, "new"); err != nil {
				return err
			}
		}
		return a.pay(ctx, "old")
	})
	a.mended.Store(true)
	a.do(onKey(admin.Redrive, "t"), 1, 0)
	a.parked("held", "unreached_call")

	page := openSite(t, a.Env, admin.ConsoleConfig{Authorize: asAda}).get("tasks").press(admin.Redrive, 0)
	previewFrom := func(step string) {
		values := url.Values{"from": {step}}
		for _, input := range page.all("input", "type", "hidden") {
			if attrOf(input.Parent, "id") == "from" {
				values.Add(attrOf(input, "name"), attrOf(input, "value"))
			}
		}
		page = page.send(http.MethodGet, page.resolve(attrOf(page.first("form", "id", "from"), "action")+"?"+values.Encode()), nil)
	}
	previewFrom("<i>old")
	page.want(http.StatusOK, "Redrive: 0 tasks", `no step "<i>old", only: effect pay (old)`)
	previewFrom("pay (old)")
	page.want(http.StatusOK, "Redrive: 1 task", "Stands:", "effect pay (old)").confirm().want(http.StatusOK, "1 task redriven")
	a.endsHavingPaid("old new")
}

// fallingBack pays through a second provider, with a memo between the two.
func (a agent) fallingBack(ctx context.Context) error {
	if err := a.pay(ctx, "primary"); err == nil || effect.MustReturn(err) {
		return err
	}
	_, err := a.ask(ctx, "excuse")
	return errors.Join(err, a.pay(ctx, "backup"))
}

func TestARedriveKeepsTheFailuresBeforeItsStep(t *testing.T) {
	a := newAgent(t)
	a.start(a.fallingBack)
	a.mended.Store(true)
	a.do(from("t", "excuse"), 1, 0)
	a.endsHavingPaid("backup")
}

func TestARedriveFromAStepThatOnlyFailedTriesItAgain(t *testing.T) {
	a := newAgent(t)
	var deployed atomic.Bool
	a.start(func(ctx context.Context) error {
		_, err := effect.Memo(ctx, "quote", func(context.Context) (int, error) {
			if !deployed.Load() {
				return 0, errors.New("no quote")
			}
			return 1, nil
		})
		switch {
		case err == nil:
			return a.pay(ctx, "quoted")
		case deployed.Load():
			return err
		}
		return a.pay(ctx, "guessed")
	})
	deployed.Store(true)
	a.mended.Store(true)
	a.do(onKey(admin.Redrive, "t"), 1, 0)
	a.parked("held", "unreached_call")
	if r := a.do(from("t", "quote"), 1, 0).Targets[0].Rewind; !slices.Equal(r.Retried, []string{"memo quote"}) {
		t.Errorf("the rewind is %+v", r)
	}
	a.endsHavingPaid("guessed quoted")
}

func TestARedriveFromAMemoTakesInTheCallsInsideIt(t *testing.T) {
	a := newAgent(t)
	a.start(func(ctx context.Context) error {
		_, err := effect.Memo(ctx, "outer", func(ctx context.Context) (int, error) {
			return 0, a.pay(ctx, fmt.Sprint(a.mended.Load()))
		})
		return err
	})
	a.mended.Store(true)
	a.do(from("t", "memo outer"), 1, 0)
	a.endsHavingPaid("false true")
}

func TestARedriveKeepsTransactionsAndSharedMemos(t *testing.T) {
	a := newAgent(t)
	a.start(func(ctx context.Context) error {
		_, err := a.ask(ctx, "plan")
		return err
	})
	a.Exec(`INSERT INTO semel.journal_memos (id, consumer, scope, key, hop, name, value, inside) VALUES (gen_random_uuid(), 'agent', '', 't', '', 'note', '1', '{}')`)
	other := a.Park("permanent")
	a.Exec(`INSERT INTO semel.journal_memo_callers (memo, task) SELECT m.id, p.id FROM semel.journal_memos m, semel.task_pending p WHERE m.name = 'plan' AND p.key = $1`, other.Key)
	a.refuses("plan", "another unfinished task has read memo plan")
	a.do(onKey(admin.Discard, other.Key), 1, 0)
	if r := a.do(from("t", "plan"), 1, 0).Targets[0].Rewind; !slices.Equal(r.Standing, []string{"transaction note"}) {
		t.Errorf("the rewind is %+v", r)
	}
	a.require(1, `SELECT count(*) FROM semel.journal_memos WHERE name = 'note'`)

	// A conflict has the key of the task that it clashes with, and none of its steps.
	a.must(consumer.Submit(t.Context(), a.JS, "tasks.agent.run", "t", 2))
	a.parked("conflict", "conflict")
	a.do(admin.Request{Action: admin.Redrive, Filter: admin.Filter{State: "conflict"}, From: "note"}, 0, 1)
}

func TestARedriveDoesNotCrossATakenSignal(t *testing.T) {
	a := newAgent(t)
	a.run(func(ctx context.Context) error {
		plan, _ := a.ask(ctx, "plan")
		if _, err := await.Signal[bool](ctx, "approval", time.Hour); err != nil {
			return err
		}
		seat, _ := a.ask(ctx, "seat")
		return a.pay(ctx, plan+" "+seat)
	})
	a.parked("waiting", "waiting")
	_, err := a.Signal(t.Context(), admin.SignalRequest{Key: "t", Name: "approval", Payload: []byte("true"), Actor: "tester"})
	a.must(err)
	a.parked("dead", "permanent")
	a.mended.Store(true)
	a.refuses("plan", "signal approval has taken a signal")
	a.refuses("approval", "signal approval has taken a signal")
	a.do(from("t", "seat"), 1, 0)
	a.endsHavingPaid("train train train bus")
}

func TestATimelineHasFailedTriesAndDurations(t *testing.T) {
	a := newAgent(t)
	a.start(func(ctx context.Context) error {
		if err := a.fallingBack(ctx); err != nil {
			return err
		}
		return await.Sleep(ctx, "nap", 50*time.Millisecond)
	})
	a.Exec(`UPDATE semel.task_pending SET stored_at = created_at - interval '90 s';
		UPDATE semel.journal_effects SET first_sent_at = first_sent_at - interval '1 hour' WHERE label = 'backup'`)
	timeline, err := a.Inspect(t.Context(), "", "t")
	a.must(err)
	for summary, least := range map[string]float64{
		"left the queue": 90, "pay backup is done after 1 call": 3600, "stopped waiting for the end of the sleep nap": 0.05,
		"a try of effect pay (primary) failed": 0,
	} {
		i := slices.IndexFunc(timeline.Events, func(e admin.Event) bool { return e.Summary == summary })
		if i < 0 || timeline.Events[i].Seconds < least || timeline.Events[i].Seconds > least+testenv.Timeout.Seconds() {
			t.Errorf("%q did not take a little over %v s: %+v", summary, least, timeline.Events)
		}
	}
	page := openSite(t, a.Env, admin.ConsoleConfig{Authorize: asAda}).get("key?key=t").want(http.StatusOK, "took 1m30s")
	if failure := textOf(page.first("ol", "class", "timeline")); !strings.Contains(failure, "<b>down</b>") || strings.Contains(failure, "\x1b") {
		t.Errorf("the error is not shown as text: %q", failure)
	}
}
