package admin_test

import (
	"context"
	"net/http"
	"testing"

	"github.com/semel/semel/admin"
	"github.com/semel/semel/await"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/testing/parkedcases"
	"github.com/semel/semel/internal/testing/testenv"
)

func TestConsoleSuppliesTheIDsOfSignalsAndMessages(t *testing.T) {
	d := newDesk(t)
	a := d.Approvals()
	a.Ask("", "k", parkedcases.Request{})
	s := openSite(t, d.Env, admin.ConsoleConfig{Authorize: asAda})
	answer := func(text string) *webPage {
		return s.get("waiting").want(http.StatusOK, text).follow("class", "answer")
	}
	const yes = `{"approved":true}`
	stale := answer("signal approval")
	stale.confirm("name", "approval", "payload", yes).want(http.StatusOK, "Receipt: delivered")
	a.AwaitEnd("k", "done")

	w, err := consumer.New(d.Config("refunds"))
	testenv.Must(t, err)
	consumer.HandleLong(w, "tasks.refunds.ask", func(ctx context.Context, _ *consumer.LongTask[int]) (string, error) {
		if _, err := await.Signal[map[string]bool](ctx, "approval", 0); err != nil {
			return "", err
		}
		return await.Next[string](ctx, "chat", 0)
	})
	d.Run(t.Context(), w)
	testenv.Must(t, consumer.Submit(t.Context(), d.JS, "tasks.refunds.ask", "k", 0))
	const parkedOn = `SELECT count(*) FROM semel.task_pending p JOIN semel.journal_waits w ON w.id = ANY (p.waits) WHERE p.state = 'waiting' AND w.kind = `
	d.await(1, parkedOn+`'signal'`)
	stale.confirm("name", "approval", "payload", yes).want(http.StatusOK, "Receipt: duplicate", "Another wait is open")
	mine, yours := answer("signal approval"), answer("signal approval")
	mine.confirm("name", "approval", "payload", yes).want(http.StatusOK, "Receipt: delivered")
	d.await(1, parkedOn+`'next'`)
	yours.confirm("name", "approval", "payload", yes).want(http.StatusOK, "Receipt: duplicate")

	form := answer("mailbox chat")
	form.confirm("name", "chat", "payload", `"hello"`).want(http.StatusOK, "Receipt: delivered")
	form.confirm("name", "chat", "payload", `"hello"`).want(http.StatusOK, "Receipt: duplicate")
	d.await(1, `SELECT count(*) FROM semel.task_keys WHERE result = '"hello"'`)
}
