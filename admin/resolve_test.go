package admin_test

import (
	"context"
	"errors"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/semel/semel/admin"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/internal/testing/testenv"
)

// found resolves the charge of a parked case as done.
func found(key string) admin.Request {
	return admin.Request{Action: admin.ResolveDone, Filter: admin.Filter{Key: key}, Output: []byte(`"ch-` + key + `"`)}
}

type charged struct {
	ID    string `json:"id"`
	Cents int    `json:"cents"`
}

// timedOutCharge holds the task "k", whose first call has got no answer.
func (d desk) timedOutCharge(settle time.Duration) {
	charge := effect.Effect[int, *charged]{Name: "charge", Timeout: time.Second, Settle: settle,
		Call: func(context.Context, string, int) (*charged, error) {
			if d.Exec(`INSERT INTO charges VALUES ('k', clock_timestamp())`); d.Count(`SELECT count(*) FROM charges`) == 1 {
				return nil, errors.New("504")
			}
			return &charged{ID: "second"}, nil
		}}
	w := d.worker(d.Config("shop"))
	consumer.HandleLong(w, "tasks.shop.pay", func(ctx context.Context, _ *consumer.LongTask[int]) (*charged, error) {
		return charge.Do(ctx, "all", 1)
	})
	d.Run(d.t.Context(), w)
	d.submit("tasks.shop.pay", "k")
	d.await(1, `SELECT count(*) FROM semel.task_pending WHERE state = 'held'`)
}

func TestAbsentTakesEffectWhenSettleIsOver(t *testing.T) {
	t.Parallel()
	for name, noted := range map[string]bool{"noted": true, "held by an earlier release": false} {
		t.Run(name, func(t *testing.T) {
			d := newDesk(t)
			d.timedOutCharge(2 * time.Second)
			settled := testenv.Value[time.Time](d.Env, `SELECT deadline + '2 s' FROM semel.journal_effects`)
			if !noted {
				d.Exec(`UPDATE semel.journal_effects SET settle = NULL, shape = NULL`)
			}
			result := d.do(onKey(admin.ResolveAbsent, "k"), 1, 0)
			if said := result.Targets[0].EffectiveAt; noted && result.At.Before(settled) && !said.Equal(settled) {
				t.Errorf("it is said to take effect at %s, want %s", said, settled)
			}
			d.await(1, `SELECT count(*) FROM semel.task_keys WHERE outcome = 'done'`)
			d.require(1, `SELECT count(*) FROM charges WHERE id::timestamptz >= $1`, settled)
		})
	}
}

func TestCallThatLandsAfterAbsentCanBeResolvedAsDone(t *testing.T) {
	d := newDesk(t)
	d.timedOutCharge(time.Hour)
	s := openSite(t, d.Env, admin.ConsoleConfig{Authorize: asAda})
	s.get("effects").press(admin.ResolveAbsent).want(http.StatusOK, "takes effect at").confirm().want(http.StatusOK, "takes effect at")
	d.await(1, `SELECT count(*) FROM semel.task_pending WHERE state = 'retrying' AND due_at > now()`)
	s.get("").want(http.StatusOK, "Nothing waits for a person")
	s.get("key?key=k").want(http.StatusOK, "Absent from")
	testenv.Eventually(t, "the correction", func() bool {
		result, err := d.Do(t.Context(), admin.Request{Action: admin.ResolveDone, All: true, Output: []byte(`{"id":"first"}`), Actor: "ada"})
		d.must(err)
		return result.Applied == 1
	})
	d.await(1, `SELECT count(*) FROM semel.task_keys WHERE position('first' IN result) > 0`)
	d.require(1, `SELECT count(*) FROM charges`)
}

func TestDoneNeedsAnOutputThatFits(t *testing.T) {
	d := newDesk(t)
	d.timedOutCharge(time.Hour)
	const members = `an object with "id" (a string), "cents" (a number)`
	form := openSite(t, d.Env, admin.ConsoleConfig{Authorize: asAda}).get("effects").press(admin.ResolveDone).want(http.StatusOK, members)
	for _, output := range []string{"", "null", "{}", `"ch_1"`, `[]`, `{"id":7}`, `{"charge":"ch_1"}`, `{"charge_id":"ch_1","cents":5}`} {
		_, err := d.Do(t.Context(), admin.Request{Action: admin.ResolveDone, All: true, Output: []byte(output), Actor: "ada"})
		if !errors.Is(err, admin.ErrInvalid) || !strings.Contains(err.Error(), members) {
			t.Errorf("the output %q gave %v", output, err)
		}
		form = form.confirm("output", output, "note", "seen").want(http.StatusBadRequest, members)
		if form.first("input", "name", "note", "value", "seen"); textOf(form.first("textarea")) != output {
			t.Errorf("the form has lost the output %q", output)
		}
	}
	d.require(0, `SELECT count(*) FROM semel.admin_audit`)
	form.confirm("output", `{"id":"ch_1"}`).want(http.StatusOK, "1 effect resolved")
	d.await(1, `SELECT count(*) FROM semel.task_keys WHERE position('ch_1' IN result) > 0`)
}

func TestBulkDoneSkipsEffectsThatNeedAnOutput(t *testing.T) {
	d := newDesk(t)
	d.Park("effect_unknown")
	d.Park("effect_partial")
	d.Park("undo_failed")
	d.Exec(`UPDATE semel.journal_effects SET shape = NULL WHERE consumer = 'effect_partial'`) // As an earlier release left it.
	d.do(admin.Request{Action: admin.ResolveDone, All: true}, 1, 2)
	d.require(1, `SELECT count(*) FROM semel.admin_audit WHERE consumer = 'undo_failed'`)
}
