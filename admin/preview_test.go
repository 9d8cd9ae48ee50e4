package admin_test

import (
	"context"
	"errors"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/semel/semel"
	"github.com/semel/semel/admin"
	"github.com/semel/semel/await"
	"github.com/semel/semel/consumer"
)

// refunds has one dead task, one that waits for its approval and then meets a 503, and one
// that runs until release is closed and then meets one too.
func (d desk) refunds() (release chan struct{}) {
	release = make(chan struct{})
	config := d.Config("refunds")
	config.MinBackoff, config.MaxBackoff = time.Hour, time.Hour
	w := d.worker(config)
	consumer.HandleLong(w, "tasks.refunds.pay", func(ctx context.Context, task *consumer.LongTask[int]) (int, error) {
		switch task.Key {
		case "dead":
			return 0, semel.Permanent(errors.New("no such order"))
		case "running":
			<-release
		default:
			if _, err := await.Signal[bool](ctx, "approval", time.Hour); err != nil {
				return 0, err
			}
		}
		return 0, semel.RetryAfter(time.Hour, errors.New("503"))
	})
	d.Run(d.t.Context(), w)
	for _, key := range []string{"dead", "waiting", "running"} {
		d.submit("tasks.refunds.pay", key)
	}
	d.await(3, `SELECT count(*) FROM semel.task_pending WHERE state = key`)
	return release
}

func TestActionLeavesTasksThatCameToMatchAfterItsPreview(t *testing.T) {
	t.Parallel()
	for _, action := range []admin.Action{admin.Discard, admin.Abandon, admin.Redrive} {
		for _, door := range []string{"console", "Preview", "Before"} {
			t.Run(string(action)+"/"+door, func(t *testing.T) {
				d := newDesk(t)
				release := d.refunds()
				request := admin.Request{Action: action, Filter: admin.Filter{Consumer: "refunds"}, DryRun: true}
				preview := d.do(request, 1, 1)
				page := openSite(t, d.Env, admin.ConsoleConfig{Authorize: asAda}).get("tasks?consumer=refunds").press(action).want(http.StatusOK, ": 1 task")

				close(release)
				_, err := d.Signal(t.Context(), admin.SignalRequest{Key: "waiting", Name: "approval", Payload: []byte("true"), Actor: "bob"})
				d.must(err)
				d.await(2, `SELECT count(*) FROM semel.task_pending WHERE state = 'retrying' AND error LIKE '%503%'`)

				switch request.DryRun = false; door {
				case "console":
					page.confirm().want(http.StatusOK, "1 task ")
				case "Preview":
					request.Preview = preview
					d.do(request, 1, 1)
				default:
					request.Filter.Before = preview.At
					d.do(request, 1, 0)
				}
				d.require(0, `SELECT count(*) FROM semel.admin_audit WHERE action = $1 AND key <> 'dead'`, action)
				d.require(2, `SELECT count(*) FROM semel.task_pending WHERE due_at > now() + '10 min' AND error LIKE '%503%'`)
			})
		}
	}
}

func TestEachActionSkipsARecordThatChangedAfterItsPreview(t *testing.T) {
	t.Parallel()
	const (
		calledAgain = `UPDATE semel.journal_effects SET attempt = attempt + 1`
		stuckAnew   = `UPDATE semel.relay_outbox SET reason = 'no_answer'`
		diedAgain   = `UPDATE semel.task_pending SET updated_at = clock_timestamp()`
		charged     = `INSERT INTO semel.journal_effects (id, name, scope, key, label, consumer, hop, state, attempt, token, undoable, fingerprint, input, error)
			SELECT id, 'charge', scope, key, 'all', consumer, hop, 'done', 1, id, false, '', '', '' FROM semel.task_pending`
	)
	for action, c := range map[admin.Action]struct{ reason, change string }{
		admin.Redrive: {"permanent", diedAgain}, admin.Discard: {"snoozed", charged}, admin.Abandon: {"snoozed", charged},
		admin.ResolveDone: {"effect_unknown", calledAgain}, admin.ResolveAbsent: {"effect_unknown", calledAgain},
		admin.Approve: {"look_alike", calledAgain}, admin.Reject: {"look_alike", calledAgain},
		admin.Retry: {"no_stream", stuckAnew}, admin.Drop: {"no_stream", stuckAnew},
	} {
		t.Run(string(action), func(t *testing.T) {
			d := newDesk(t)
			d.Park(c.reason)
			request := admin.Request{Action: action, All: true, DryRun: true}
			if action == admin.ResolveDone {
				request.Output = []byte(`"ch-1"`)
			}
			request.Preview, request.DryRun = d.do(request, 1, 0), false
			page := openSite(t, d.Env, admin.ConsoleConfig{Authorize: asAda}).get(string(action.Kind()) + "s").press(action)
			d.Exec(c.change)
			if why := d.do(request, 0, 1).Targets[0].Skipped; !strings.Contains(why, "has changed") {
				t.Errorf("skipped because %s", why)
			}
			page.confirm("output", string(request.Output)).want(http.StatusOK, "1 skipped", "has changed")
			d.require(0, `SELECT count(*) FROM semel.admin_audit`)
		})
	}
}

func TestEmptyPreviewAppliesToNothing(t *testing.T) {
	d := newDesk(t)
	drop, discard := admin.Request{Action: admin.Drop, All: true, DryRun: true}, admin.Request{Action: admin.Discard, All: true, DryRun: true}
	drop.Preview, drop.DryRun = d.do(drop, 0, 0), false
	discard.Preview, discard.DryRun = d.do(discard, 0, 0), false
	d.Park("permanent")
	d.Park("no_stream")
	d.do(drop, 0, 0)
	d.do(discard, 0, 0)

	// The message is older than this time, and became stuck after it.
	d.Exec(`UPDATE semel.relay_outbox SET created_at = created_at - interval '1 h'`)
	d.do(admin.Request{Action: admin.Drop, All: true, Filter: admin.Filter{Before: drop.Preview.At}}, 0, 0)
	d.do(admin.Request{Action: admin.Drop, All: true, Filter: admin.Filter{Before: time.Now()}}, 1, 0)

	discard.Preview, discard.Actor = drop.Preview, "ada"
	if _, err := d.Do(t.Context(), discard); !errors.Is(err, admin.ErrInvalid) {
		t.Errorf("the preview of another action gave %v", err)
	}
}

func TestConsoleOffersNoRedriveThatWouldParkAgain(t *testing.T) {
	d := newDesk(t)
	for _, reason := range []string{"conflict", "effect_unknown", "look_alike"} {
		d.Park(reason)
	}
	list := openSite(t, d.Env, admin.ConsoleConfig{Authorize: asAda}).get("tasks")
	if list.first("button", "value", "discard"); len(list.all("button", "value", "redrive")) > 0 {
		t.Error("the list offers a redrive")
	}
}

func TestConsoleKeepsTheFilterAndShowsAResultWithoutActingAgain(t *testing.T) {
	shop := openBrokenShop(t)
	shop.kill(1, 2)
	s := openSite(t, shop.Env, admin.ConsoleConfig{Authorize: asAda})
	preview := s.get("tasks?consumer=shop&within=2h").press(admin.Redrive)
	refused := preview.confirm("spread", "soon", "note", "mended").want(http.StatusBadRequest, "not a length of time", "Redrive: 2 tasks")
	refused.first("input", "name", "note", "value", "mended")
	result := refused.confirm().want(http.StatusOK, "2 tasks redriven")
	for _, page := range []*webPage{preview, result} {
		if back := page.follow("class", "back").url.RawQuery; back != "consumer=shop&within=2h" {
			t.Errorf("%s leads back to the filter %q", page.url, back)
		}
	}
	s.send(http.MethodGet, result.url.String(), nil).want(http.StatusOK, "2 tasks redriven", "k1")
	openSite(t, shop.Env, admin.ConsoleConfig{Authorize: asAda}).get("result?"+result.url.RawQuery).want(http.StatusOK, "2 tasks redriven", "See the audit")
	shop.await(2, `semel.admin_audit`)
}
