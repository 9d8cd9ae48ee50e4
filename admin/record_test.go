package admin_test

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
	"github.com/semel/semel/admin"
	"github.com/semel/semel/await"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/internal/testing/parkedcases"
	"github.com/semel/semel/tasks"
)

func (d desk) site() *site { return openSite(d.t, d.Env, admin.ConsoleConfig{Authorize: asAda}) }

func (d desk) approveAsBob(key string) {
	_, err := d.Signal(d.t.Context(), admin.SignalRequest{Key: key, Name: "approval", Payload: []byte(`{"approved":true}`), Actor: "bob"})
	d.must(err)
}

func TestCancelNamesACallWithNoUndoWhichThenNeedsAttention(t *testing.T) {
	d := newDesk(t)
	landed := make(chan struct{})
	pay := effect.Effect[int, int]{Name: "pay", Call: func(context.Context, string, int) (int, error) { <-landed; return 1, nil }}
	w := d.worker(d.Config("shop"))
	consumer.HandleLong(w, "tasks.shop.refund", func(ctx context.Context, _ *consumer.LongTask[int]) (int, error) {
		if _, err := await.Signal[map[string]bool](ctx, "approval", time.Hour); err != nil {
			return 0, err
		}
		return pay.Do(ctx, "all", 1)
	})
	d.Run(t.Context(), w)
	d.submit("tasks.shop.refund", "k")
	d.await(1, `SELECT count(*) FROM semel.task_pending WHERE state = 'waiting'`)
	s := d.site()
	form := s.get("cancel?key=k")

	d.approveAsBob("k")
	d.await(1, `SELECT count(*) FROM semel.journal_effects WHERE state = 'calling'`)
	form.confirm().want(http.StatusBadRequest, "was not cancelled", "pay (all) of key k has no Undo. It is in flight").confirm().want(http.StatusOK, "delivered")
	close(landed)
	d.await(1, `SELECT count(*) FROM semel.task_keys WHERE outcome = 'abandoned'`)

	status, err := d.Status(t.Context())
	if d.must(err); len(status.Attention) != 1 || status.Attention[0].Reason != "no_undo" || !status.Attention[0].NeedsPerson {
		t.Fatalf("what needs attention: %+v", status.Attention)
	}
	d.do(onKey(admin.ResolveAbsent, "k"), 0, 1)
	s.get("").follow("href", "reason=no_undo").press(admin.Acknowledge).confirm().want(http.StatusOK, "1 effect acknowledged")
	s.get("").want(http.StatusOK, "Nothing waits for a person")
}

func TestAuditOfAMessageIsOnItsSendersTimeline(t *testing.T) {
	d := newDesk(t)
	c := d.Park("no_stream")
	d.do(onKey(admin.Drop, c.Key), 1, 0)
	d.site().get("key?key="+c.Key).want(http.StatusOK, "drop by tester", "out.no_stream was stuck")
}

func TestAuditOfAConsumerHasItsSignalsAndCancels(t *testing.T) {
	d := newDesk(t)
	approvals := d.Approvals()
	d.approveAsBob("early")
	approvals.Submit("", "early", parkedcases.Request{})
	approvals.AwaitEnd("early", "done")
	approvals.Ask("", "purged", parkedcases.Request{})
	_, err := d.Cancel(t.Context(), admin.CancelRequest{Key: "purged", Actor: "bob"})
	d.must(err)
	approvals.AwaitEnd("purged", "abandoned")
	d.Exec(`DELETE FROM semel.task_keys WHERE key = 'purged'`)
	for name, want := range map[string]int{"approvals": 2, "another": 0} {
		list, err := d.Audit(t.Context(), admin.Filter{Consumer: name}, admin.Page{})
		if d.must(err); len(list.Items) != want {
			t.Errorf("the audit of %s: %+v", name, list.Items)
		}
	}
}

func TestActivityCountsTasksByHowTheyEnded(t *testing.T) {
	d := newDesk(t)
	w := d.worker(d.Config("shop"))
	consumer.Handle(w, "tasks.shop.place", func(_ context.Context, _ pgx.Tx, task *consumer.Task[int]) (int, error) {
		switch {
		case task.Key == "cancelled":
			return 0, semel.Snooze(time.Hour)
		case task.Key == "dead":
			return 0, semel.Permanent(errors.New("closed"))
		case task.Attempt < 4:
			return 0, errors.New("busy")
		}
		return 0, nil
	})
	stop := d.Run(t.Context(), w)
	for _, key := range []string{"cancelled", "dead", "retried"} {
		d.submit("tasks.shop.place", key)
	}
	d.await(2, `SELECT count(*) FROM semel.task_pending WHERE reason IN ('snoozed', 'permanent')`)
	_, err := d.Cancel(t.Context(), admin.CancelRequest{Key: "cancelled", Actor: "bob"})
	d.must(err)
	d.do(onKey(admin.Discard, "dead"), 1, 0)
	d.await(3, `SELECT count(*) FROM semel.task_keys WHERE finished_at IS NOT NULL`)
	stop()
	minutes, err := d.Activity(t.Context(), "shop", time.Hour)
	d.must(err)
	var sum admin.Minute
	for _, m := range minutes {
		sum.Done, sum.GivenUp, sum.Parked = sum.Done+m.Done, sum.GivenUp+m.GivenUp, sum.Parked+m.Parked
	}
	if want := (admin.Minute{Done: 1, GivenUp: 2, Parked: 1}); sum != want {
		t.Errorf("counted %+v, want %+v", sum, want)
	}
}

func TestTimelineHasASignalsPayloadAndSenderAndTheNamesOfEndedChildren(t *testing.T) {
	d := newDesk(t)
	approvals := d.Approvals()
	approvals.Ask("", "k", parkedcases.Request{Checks: 2})
	client, err := tasks.New(tasks.Config{Pool: d.Pool})
	d.must(err)
	_, err = client.Send(t.Context(), nil, "k", "chat", "m1", "hello")
	d.must(err)
	d.approveAsBob("k")
	approvals.AwaitEnd("k", "done")
	s := d.site()
	s.get("tree?key=k").want(http.StatusOK, "check-0", "check-1", "tasks.approvals.check")
	d.Exec(`DELETE FROM semel.relay_outbox_sent; DELETE FROM semel.relay_log`)
	s.get("key?key=k").want(http.StatusOK, "from bob", `{"approved":true}`, "from a program with the role", `"hello"`, "check-1", "tasks.approvals.check")
}

func TestKeyOfASentEventLeadsToTheEvent(t *testing.T) {
	d := newDesk(t)
	d.Approvals().Ask("acme", "k", parkedcases.Request{})
	s := d.site()
	event := s.get("messages?state=sent").follow("href", "key?").want(http.StatusOK, "sent events.approval_needed")
	s.get("key?key="+event.url.Query().Get("key")).want(http.StatusOK, "sent events.approval_needed")

	// It is found by its links after it has left the latest.
	d.Exec(`INSERT INTO semel.relay_outbox_sent (id, seq, created_at, stream_seq, unverified, stream, consumer, scope, key, hop, parent, subject, envelope, payload)
		SELECT gen_random_uuid(), n, now(), n, false, '', '', '', '', '', '', '', '', '' FROM generate_series(1, 50000) n`)
	s.get("key?key=k&scope=acme").follow("class", "child").want(http.StatusOK, "sent events.approval_needed")
}

func TestAgesInDaysAndPastedKeys(t *testing.T) {
	shop := openBrokenShop(t)
	shop.kill(1, 2)
	shop.submit("", "tasks.order.place", "k2 ", "spaced")
	shop.await(3, `semel.task_pending WHERE state = 'dead'`)
	s := openSite(t, shop.Env, admin.ConsoleConfig{Authorize: asAda})
	for query, want := range map[string][]string{
		"within=7d": {"k1", "k2", "k2 "}, "within=1w+2d&key=k1": {"k1"}, "key=k1+": {"k1"}, "root=+k1&consumer=shop+": {"k1"}, "key=k2+": {"k2 "},
	} {
		var got []string
		for _, box := range s.get("tasks?"+query).want(http.StatusOK).all("input", "type", "checkbox") {
			got = append(got, strings.TrimPrefix(attrOf(box, "aria-label"), "Select "))
		}
		if slices.Sort(got); !slices.Equal(got, want) {
			t.Errorf("%s lists %q, want %q", query, got, want)
		}
	}
	s.get("key?scope=&key=k1+").want(http.StatusOK, "Key k1")
}

func TestEraseTakesNoMoreThanItsPreview(t *testing.T) {
	d := newDesk(t)
	approvals := d.Approvals()
	finish := func(n int) {
		key := fmt.Sprint("k", n)
		approvals.Ask("acme", key, parkedcases.Request{})
		_, err := d.Signal(t.Context(), admin.SignalRequest{Scope: "acme", Key: key, Name: "approval", Payload: []byte(`{"approved":true}`), Actor: "bob"})
		d.must(err)
		approvals.AwaitEnd(key, "done")
	}
	request := admin.EraseRequest{Scope: "acme", WholeScope: true, Actor: "ada"}
	preview := func() {
		var err error
		request.Preview, err = d.Erase(t.Context(), admin.EraseRequest{Scope: "acme", WholeScope: true, DryRun: true})
		d.must(err)
	}
	finish(1)
	preview()
	finish(2)
	if _, err := d.Erase(t.Context(), request); err == nil || !strings.Contains(err.Error(), "nothing was erased") {
		t.Fatalf("got %v", err)
	}
	d.require(2, `SELECT count(*) FROM semel.task_keys WHERE position('decided' IN result) > 0`)
	preview()
	_, err := d.Erase(t.Context(), request)
	d.must(err)
	d.require(0, `SELECT count(*) FROM semel.task_keys WHERE position('decided' IN result) > 0`)
}

func TestTaskBehindADeadHeadIsListedAndNamesIt(t *testing.T) {
	d := newDesk(t)
	d.Block(d.Config("bank"), "account-1")
	s := d.site()
	for _, filter := range []string{"key=post-2", "consumer=bank", "state=queued"} {
		s.get("tasks?"+filter).want(http.StatusOK, "post-2", "Behind post-0, which is dead (permanent).")
	}
	s.get("key?key=post-2").follow("class", "mono head").want(http.StatusOK, "Key post-0", "the account is closed")
	d.do(onKey(admin.Discard, "post-2"), 0, 1)
	d.do(admin.Request{Action: admin.Discard, All: true, DryRun: true}, 1, 0)
}
