package effect_test

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/semel/semel"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/internal/kit/probe"
	"github.com/semel/semel/internal/testing/testenv"
)

// timed notes how long its call was given, and checks that the ledger shows no earlier deadline.
func (r *rig) timed(given *time.Duration) charger {
	e := r.blind()
	e.Timeout = 4 * time.Second
	e.Call = func(ctx context.Context, reference string, _ charge) (receipt, error) {
		deadline, _ := ctx.Deadline()
		*given = time.Until(deadline)
		recorded := value[time.Time](r, `SELECT deadline FROM semel.journal_effects WHERE id = $1::uuid`, reference)
		equal(r, "the recorded deadline bounds the call", deadline.After(recorded), false)
		return receipt{}, nil
	}
	return e
}

func TestWaitingForThePoolIsNotTheCallsTime(t *testing.T) {
	r := newRig(t)
	pool := testenv.Pool(t, r.url)
	ledger := r.newLedger(effect.Config{Name: "shop", Pool: pool})
	var given time.Duration
	r.do(at(runOf(ledger, "k"), probe.BeforeIntent, func() {
		var taken []*pgxpool.Conn
		for range pool.Stat().MaxConns() {
			conn, err := pool.Acquire(t.Context())
			r.must(err)
			taken = append(taken, conn)
		}
		time.AfterFunc(2*time.Second, func() {
			for _, conn := range taken {
				conn.Release()
			}
		})
	}), r.timed(&given), "a", nil)
	equal(r, fmt.Sprint("the call has its timeout, with ", given), given > 3*time.Second, true)
}

func TestASlowCommitIsNotTheCallsTime(t *testing.T) {
	r := newRig(t)
	r.exec(`CREATE FUNCTION slow() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_sleep(2); RETURN NULL; END';
		CREATE TRIGGER slow AFTER INSERT ON semel.journal_effects FOR EACH ROW EXECUTE FUNCTION slow()`)
	var given time.Duration
	r.do(r.run("k"), r.timed(&given), "a", nil)
	equal(r, fmt.Sprint("the call has its timeout and no more, with ", given), given > 3*time.Second && given <= 4*time.Second, true)
}

func TestAFailureThatTheProviderReplaysPausesNobodyElse(t *testing.T) {
	r := newRig(t)
	e := r.withLookup()
	e.PauseAfter = 2
	var err error
	for range 6 {
		r.next(losesCall)
		_, err = e.Do(r.run("poisoned"), "a", ten)
		r.is(err, effect.ErrUnknown)
		r.pass(settled)
	}
	r.says(err, "send 6 with this reference", "replaying a failure", "new key")
	equal(r, "pauses", value[int](r, `SELECT count(until) FROM semel.journal_breakers`), 0)
}

func TestASnoozeFromACallSaysWhatToUseInstead(t *testing.T) {
	r := newRig(t)
	r.next(answer{err: semel.Snooze(time.Second)})
	_, err := r.blind().Do(r.run("k"), "a", ten)
	r.is(err, effect.ErrUnknown)
	r.says(err, "semel.RetryAfter", "Limit")
}

func TestGoroutinesWithOneLabelShareOneCall(t *testing.T) {
	r := newRig(t)
	ctx, second := r.run("k"), make(chan error, 1)
	r.do(at(ctx, probe.BeforeCall, func() {
		go func() {
			_, err := r.blind().Do(ctx, "a", ten)
			second <- err
		}()
		select {
		case err := <-second:
			t.Fatalf("the second did not wait for the first, and got %v", err)
		case <-time.After(time.Second):
		}
	}), r.blind(), "a", nil)
	r.must(testenv.Receive(t, "the second's answer", second))
	r.saw("call")
}

func TestCloseIsAskedAboutABoundedNumberOfCalls(t *testing.T) {
	r := newRig(t)
	e, asked := r.guarded(), 0
	r.do(r.run("first"), e, "a", nil)
	r.exec(`INSERT INTO semel.journal_effects (id, name, scope, key, label, consumer, hop, state, attempt, token, undoable, fingerprint, input, error,
			likeness, guard_until)
		SELECT gen_random_uuid(), name, scope, n::text, label, consumer, hop, state, 1, token, false, fingerprint, input, '', likeness, guard_until
		FROM semel.journal_effects, generate_series(1, 3000) n`)
	e.LookAlike.Close = func(_, _ charge) bool { asked++; return false }
	r.do(r.run("k"), e, "a", nil)
	equal(r, "calls compared", asked, 1000)
	e.LookAlike.Close = nil
	r.do(r.run("k2"), e, "a", effect.ErrHeld)
}
