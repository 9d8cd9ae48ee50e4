package journal

import (
	"context"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
	"github.com/semel/semel/internal/testing/testenv"
)

// tables is a migrated database, on which a test runs single statements.
type tables struct {
	*testenv.Env
	t *testing.T
}

func newTables(t *testing.T) tables {
	t.Parallel()
	return tables{testenv.NewMigrated(t), t}
}

func newIntent(key, label string) *Intent {
	return &Intent{Token: pg.NewToken(), Timeout: time.Minute, Record: &Effect{
		ID: EffectID("charge", "", key, label), Name: "charge", Key: key, Label: label, Consumer: "shop", Fingerprint: []byte{1}, Input: []byte("1"),
	}}
}

// next is the intent of a caller that has read what in wrote.
func (in *Intent) next() *Intent {
	next := newIntent(in.Record.Key, in.Record.Label)
	next.Record.Token, next.Record.Attempt = in.Token, in.Record.Attempt+1
	return next
}

func intend(ctx context.Context, db *pg.DB, lease time.Duration, intents []*Intent) error {
	return db.DoShared(ctx, len(intents), func(b *pg.Batch) { QueueIntents(b, lease, intents) })
}

func (r tables) intend(intents ...*Intent) {
	r.t.Helper()
	testenv.Must(r.t, intend(r.t.Context(), r.DB(), time.Minute, intents))
}

func (r tables) change(c Change) bool {
	r.t.Helper()
	testenv.Must(r.t, ApplyChanges(r.t.Context(), r.DB(), []*Change{&c}))
	return c.Changed
}

const insertTask = `INSERT INTO semel.task_pending (id, token, key, state, reason, aside, consumer, scope, hop, error, attempts, stalls, crashes, abandoning, subject, stream, stream_seq)
	VALUES ($1, $1, $2, $3, $4, false, 'shop', '', '', '', 0, 0, 0, false, '', '', 0)`

func (r tables) addTask(key string, state schema.State, reason schema.Reason) pg.ID {
	id := pg.NewToken()
	r.Exec(insertTask, id.Arg(), key, state, reason)
	return id
}

func TestIntentIsWrittenOnlyOverTheRecordThatWasRead(t *testing.T) {
	r := newTables(t)
	first := newIntent("k", "a")
	r.intend(first)
	blind, second, stale, other := newIntent("k", "a"), first.next(), first.next(), newIntent("k", "b")
	second.Timeout = time.Millisecond
	r.intend(blind)
	r.intend(second)
	r.intend(stale, other)
	if got := []EffectState{blind.State, second.State, stale.State, other.State}; !slices.Equal(got, []EffectState{"", EffectCalling, "", EffectCalling}) {
		t.Errorf("the answers are %q", got)
	}
	r.WantRows(`SELECT label || attempt FROM semel.journal_effects ORDER BY label`, "a2", "b1")
	// The first call may still be running, so the shorter second one leaves its deadline.
	if stored := testenv.Value[time.Time](r.Env, `SELECT deadline FROM semel.journal_effects WHERE label = 'a'`); stored.Before(first.Deadline) {
		t.Errorf("the stored deadline %v is before the first caller's, %v", stored, first.Deadline)
	}
}

func TestUnreadIntentStopsAtAnOpenCallOrAPause(t *testing.T) {
	r := newTables(t)
	r.intend(newIntent("open", "a"))
	r.Exec(`INSERT INTO semel.journal_breakers VALUES ('mail', 1, '1 s', now())`)
	intents := []*Intent{newIntent("open", "b"), newIntent("paused", "b"), newIntent("free", "b")}
	intents[1].Record.Name = "mail"
	for _, in := range intents {
		in.Unread = true
	}
	r.intend(intents...)
	r.WantRows(`SELECT key FROM semel.journal_effects WHERE label = 'b'`, "free")
}

func TestChangeNeedsTheTokenOrTheAttempt(t *testing.T) {
	r := newTables(t)
	in, held := newIntent("k", "a"), newIntent("k", "held")
	held.Hold = true
	r.intend(in, held)
	id, open := in.Record.ID, []string{"calling", "unknown"}
	for _, c := range []struct {
		what string
		Change
		want bool
	}{
		{"another token", Change{ID: id, Token: held.Token, To: EffectFailed}, false},
		{"its token", Change{ID: id, Token: in.Token, To: EffectUnknown}, true},
		{"its token again", Change{ID: id, Token: in.Token, To: EffectFailed}, false},
		{"another attempt's answer", Change{ID: id, Attempt: 2, From: open, To: EffectFailed}, false},
		{"its late answer", Change{ID: id, Attempt: 1, From: open, To: EffectDone, Output: []byte("paid")}, true},
		{"a second answer", Change{ID: id, Attempt: 1, From: open, To: EffectFailed}, false},
		{"a failure of a call that is held", Change{ID: held.Record.ID, Token: held.Token, To: EffectFailed}, false},
	} {
		if got := r.change(c.Change); got != c.want {
			t.Errorf("a change with %s: changed is %v", c.what, got)
		}
	}
	r.WantRows(`SELECT concat_ws(' ', state, encode(output, 'escape')) FROM semel.journal_effects ORDER BY label`, "done paid", "held")
}

func TestSettlingACallWakesOnlyTheTasksHeldForIt(t *testing.T) {
	r := newTables(t)
	r.addTask("k", schema.Held, schema.ReasonEffectUnknown)
	r.addTask("k", schema.Held, schema.ReasonLookAlike)
	r.addTask("stranger", schema.Held, schema.ReasonEffectUnknown)
	in := newIntent("k", "a")
	in.ForeignTask = r.addTask("foreign", schema.Held, schema.ReasonEffectUnknown)
	r.intend(in)
	const woken = `SELECT key || ' ' || reason FROM semel.task_pending WHERE state = 'retrying' AND due_at <= now() ORDER BY key`
	r.change(Change{ID: in.Record.ID, Token: pg.NewToken(), To: EffectDone, Wake: true})
	r.WantRows(woken)
	r.change(Change{ID: in.Record.ID, Token: in.Token, To: EffectDone, Wake: true})
	r.WantRows(woken, "foreign effect_unknown", "k effect_unknown")
}

func TestPauseCountsEachCallOnceAndLetsOneTrialThrough(t *testing.T) {
	r := newTables(t)
	note := func(call byte, state EffectState, trial bool, want ...string) {
		t.Helper()
		r.change(Change{ID: pg.ID{call}, Health: Health{Name: "charge", State: state, Trial: trial, PauseAfter: 2}})
		r.WantRows(`SELECT concat_ws(' ', unknowns, CASE WHEN until IS NOT NULL THEN length END) FROM semel.journal_breakers`, want...)
	}
	note(1, EffectUnknown, false, "1")
	note(1, EffectUnknown, false, "1")
	note(2, EffectFailed, false)
	note(1, EffectUnknown, false, "1")
	note(2, EffectUnknown, false, "2 00:00:01")
	note(3, EffectFailed, false, "2 00:00:01")
	r.Exec(`UPDATE semel.journal_breakers SET until = now()`)
	for _, want := range []bool{true, false} {
		if won, err := startTrial(t.Context(), r.DB(), "charge", time.Hour); err != nil || won != want {
			t.Errorf("a trial: %v, %v; want %v", won, err, want)
		}
	}
	note(4, EffectUnknown, true, "3 00:00:02")
	note(4, EffectDone, true)
}

func TestLimitSpacesTurnsAndCountsPermits(t *testing.T) {
	r := newTables(t)
	want := func(request TurnRequest, verdict TurnVerdict, hours time.Duration) {
		t.Helper()
		got, err := takeTurn(t.Context(), r.DB(), request)
		if err != nil || got.Verdict != verdict || got.Wait.Round(time.Hour) != hours*time.Hour {
			t.Errorf("%s: %q after %v, %v; want %q after %d hours", request.Name, got.Verdict, got.Wait, err, verdict, hours)
		}
	}
	rate := TurnRequest{LimitID: LimitID{Name: "rate"}, Spacing: 4 * time.Hour, BurstTime: 4 * time.Hour, Patience: 6 * time.Hour}
	want(rate, TurnTaken, 0)
	want(rate, TurnTaken, 0)
	want(rate, TurnTaken, 4)
	want(rate, TurnTooFar, 5) // Half its patience before the free turn, in 8 hours.
	want(rate, TurnTooFar, 5)
	rate.Scope = "other"
	want(rate, TurnTaken, 0)

	id := LimitID{Name: "at once"}
	permit := func(token byte) TurnRequest {
		return TurnRequest{LimitID: id, AtOnce: 1, Permit: pg.ID{token}, Lease: time.Hour, Patience: 6 * time.Hour}
	}
	end := func(token byte, closeFor time.Duration) {
		_, err := endTurn(t.Context(), r.DB(), mover{}, id, pg.ID{token}, closeFor)
		testenv.Must(t, err)
	}
	want(permit(1), TurnTaken, 0)
	want(permit(2), TurnFull, 0)
	r.Exec(`UPDATE semel.journal_permits SET expires_at = now()`)
	want(permit(2), TurnTaken, 0)
	testenv.Must(t, renewPermit(t.Context(), r.DB(), id, pg.ID{1}, time.Hour))
	end(2, 0)
	want(permit(3), TurnFull, 0)
	end(1, 2*time.Hour)
	want(permit(3), TurnTaken, 2)
}

func TestWakeMakesDueOnlyTheTasksThatCanGoOn(t *testing.T) {
	r := newTables(t)
	park := func(key string, state schema.State, kind WaitKind, timeout time.Duration, answers ...AnswerState) {
		id := r.addTask(key, state, schema.ReasonWaiting)
		r.Exec(`WITH a AS (INSERT INTO semel.journal_answers (id, scope, key, kind, name, state, takers)
				SELECT gen_random_uuid(), '', $2, '', '', unnest($5::text[]), ARRAY[$1::uuid] RETURNING id)
			INSERT INTO semel.journal_waits (id, task, consumer, scope, key, hop, kind, name, answers, deadline)
			VALUES ($1, $1, 'shop', '', $2, '', $3, '', ARRAY(TABLE a), now() + nullif($4::interval, '0'))`, id.Arg(), key, kind, timeout, answers)
		testenv.Must(t, r.DB().Do(t.Context(), func(b *pg.Batch) { ParkOn(b, id, []pg.ID{id}) }))
	}
	park("all children ended", schema.Waiting, WaitChildren, 0, AnswerGiven, AnswerDead)
	park("asleep", schema.Waiting, WaitSleep, time.Hour)
	park("cancelled", schema.Waiting, WaitSignal, 0, AnswerOpen)
	park("closed first, timed", schema.Waiting, WaitFirst, time.Hour, AnswerClosed)
	park("closed signal", schema.Waiting, WaitSignal, time.Hour, AnswerClosed)
	park("held and signalled", schema.Held, WaitFirst, 0, AnswerOpen, AnswerGiven)
	park("one child left", schema.Waiting, WaitChildren, 0, AnswerGiven, AnswerOpen)
	park("overslept", schema.Waiting, WaitSleep, -time.Hour)
	park("running", schema.Running, WaitSignal, 0, AnswerGiven)
	r.Exec(`INSERT INTO semel.task_keys (id, last_seen, consumer, scope, key, hop, root, parent, cancelled)
		SELECT id, now(), consumer, '', key, '', '', '', 'why' FROM semel.task_pending WHERE key = 'cancelled'`)

	testenv.Must(t, Wake(t.Context(), r.DB(), "shop", new(pg.Cursor)))
	r.WantRows(`SELECT concat_ws(': ', key, reason, CASE WHEN due_at <= now() THEN 'due' WHEN due_at > now() THEN 'later' END) FROM semel.task_pending ORDER BY key COLLATE "C"`,
		"all children ended: woken: due", "asleep: waiting: later", "cancelled: abandoning: due", "closed first, timed: waiting: later",
		"closed signal: woken: due", "held and signalled: woken: due", "one child left: waiting", "overslept: woken: due", "running: waiting")
	r.WantRows(`SELECT task FROM semel.journal_wakeups`)
}

func TestCallsReadFewRowsOfFullTables(t *testing.T) {
	t.Parallel()
	testenv.WantBoundedReads(t, testenv.Backlog, 100, func(t *testing.T, db *pg.DB, step testenv.Step) {
		for _, n := range []int{1, 3} {
			var intents, retries []*Intent
			var unknown, done []*Change
			for range n {
				id := pg.NewToken()
				_, err := db.Pool().Exec(t.Context(), insertTask, id.Arg(), id.String(), schema.Running, "")
				testenv.Must(t, err)
				in := newIntent(id.String(), "a")
				in.Lease, in.Unread = schema.Lease{ID: id, Token: id}, true
				intents, retries = append(intents, in), append(retries, in.next())
				unknown = append(unknown, &Change{ID: in.Record.ID, Attempt: 2, From: []string{"calling"}, To: EffectUnknown})
				done = append(done, &Change{ID: in.Record.ID, Attempt: 2, From: []string{"unknown"}, To: EffectDone, Wake: true})
			}
			step(fmt.Sprint(n, " intents"), intend(t.Context(), db, time.Minute, intents))
			step(fmt.Sprint(n, " second intents"), intend(t.Context(), db, time.Minute, retries))
			step(fmt.Sprint(n, " outcomes"), ApplyChanges(t.Context(), db, unknown))
			step(fmt.Sprint(n, " outcomes that wake"), ApplyChanges(t.Context(), db, done))
			if !done[0].Changed {
				t.Fatal("the statements have found no record")
			}
		}
	})
}
