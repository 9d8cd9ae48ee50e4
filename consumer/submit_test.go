package consumer_test

import (
	"context"
	"errors"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/dev/devservers"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/internal/testing/wirefault"
)

func TestSubmitRefusesABadTaskAndNeverUsesTheKeyAsTheMessageID(t *testing.T) {
	r := newRig(t)
	for cause, err := range map[string]error{
		"no idempotency key": consumer.Submit(r.ctx(), r.JS, placeOrder, "", 1),
		"control character":  consumer.Submit(r.ctx(), r.JS, placeOrder, "a\r\nb: c", 1),
		"tasks.*":            consumer.Submit(r.ctx(), r.JS, "tasks.*", "k", 1),
		"encode":             consumer.Submit(r.ctx(), r.JS, placeOrder, "k", t.Fail),
		"too large":          consumer.Submit(r.ctx(), r.JS, placeOrder, "k", make([]byte, 1<<20)),
	} {
		wantError(t, err, cause)
		class, _ := semel.Classify(err)
		wantEqual(t, cause+": class", class, semel.ClassPermanent)
	}
	wantError(t, consumer.Submit(r.ctx(), r.JS, "nowhere", "k", 1), "no stream takes the subject nowhere")

	r.order(` "k" `, ` "k" `)
	stored := r.Messages("TASKS")
	if len(stored) != 2 || stored[0].Header.Get(jetstream.MsgIDHeader) == stored[1].Header.Get(jetstream.MsgIDHeader) {
		t.Fatalf("want two messages with two ids, got %v", stored)
	}
	id, err := semel.FromHeader(stored[0].Header)
	must(t, err)
	wantEqual(t, "identity", id, semel.Identity{Key: ` "k" `})
}

func TestSubmitAndWaitTellsWhyThereIsNoResult(t *testing.T) {
	r := newRig(t)
	w := r.worker()
	consumer.Handle(w, placeOrder, func(_ context.Context, _ pgx.Tx, task *orderTask) (string, error) {
		switch task.Key {
		case "dead":
			return "", semel.Permanent(errors.New("no\r\nSemel-Outcome: done"))
		case "held":
			return "", semel.Unknown(errBroken)
		}
		return strings.Repeat("x", task.Data.Cents), nil
	})
	r.run(w)
	for _, state := range []string{"dead", "held", "dead", "held"} {
		_, err := r.ask(state, order{})
		if wantError(t, err, "it is "+state); !errors.Is(err, semel.ErrParked) {
			t.Errorf("%v is not ErrParked", err)
		}
	}
	_, err := r.ask("text", order{})
	wantError(t, err, "it is done, but its result does not decode")
	_, err = r.ask("large", order{Cents: 1<<20 - 10})
	wantError(t, err, "it is done, but the result is larger")
}

func TestSubmitAndWaitEndsWithItsConnection(t *testing.T) {
	r := newRig(t)
	conn, js := testenv.Connect(t, r.NATS.URL())
	ended := make(chan error, 1)
	go func() {
		_, err := consumer.SubmitAndWait[receipt](t.Context(), js, placeOrder, "k", order{ID: "o"})
		ended <- err
	}()
	testenv.Eventually(t, "the stream's ack arrives", func() bool { return conn.Stats().InMsgs > 0 })
	conn.Close()
	if err := testenv.Receive(t, "the end of the wait", ended); !errors.Is(err, nats.ErrConnectionClosed) {
		t.Errorf("got %v, want the connection's error", err)
	}
}

func TestSubmitAndWaitTellsThatItMayNotSubscribe(t *testing.T) {
	r := newRig(t, func(o *devservers.Options) {
		o.NATS.Configure = func(o *server.Options) {
			onlyAcks := &server.Permissions{Subscribe: &server.SubjectPermission{Allow: []string{"_INBOX.*.*"}}}
			o.Users, o.NoAuthUser = []*server.User{{Username: "all"}, {Username: "caller", Password: "p", Permissions: onlyAcks}}, "all"
		}
	})
	quietly := nats.ErrorHandler(func(*nats.Conn, *nats.Subscription, error) {})
	_, js := testenv.Connect(t, r.NATS.URL(), nats.UserInfo("caller", "p"), quietly)
	if _, err := consumer.SubmitAndWait[receipt](r.ctx(), js, placeOrder, "k", order{ID: "o"}); !errors.Is(err, nats.ErrPermissionViolation) {
		t.Errorf("got %v, want the server's refusal", err)
	}
}

func TestSubmitAndWaitEndsWithItsContext(t *testing.T) {
	r := newRig(t)
	ctx, cancel := context.WithCancel(r.ctx())
	g := newGate()
	r.run(each.handle(r.worker(), placeThen(func(ctx context.Context, tx pgx.Tx, task *orderTask) error {
		cancel()
		return g.pass(ctx, tx, task)
	})))
	if _, err := consumer.SubmitAndWait[receipt](ctx, r.JS, placeOrder, "k", order{ID: "o"}); !errors.Is(err, context.Canceled) {
		t.Errorf("got %v, want the context's error", err)
	}
	g.open()
	r.wantOnce(1)
}

func TestSubmitAndWaitAsksAgainWhenTheReplyIsLost(t *testing.T) {
	r := newRig(t)
	proxy, proxied := r.natsProxy()
	fault := proxy.DropPublishes(wirefault.Match{Marker: "Semel-Outcome", Times: 1})
	r.run(each.handle(r.worker(proxied), place))
	got, err := r.ask("k", order{ID: "o"})
	must(t, err)
	wantEqual(t, "result", got, receipt{ID: "o", Attempt: 1})
	wantEqual(t, "lost replies", fault.Fired(), 1)
	r.wantOnce(1)
}

func TestSubmitAndWaitGetsItsReplyThoughARepeatIsNotAcked(t *testing.T) {
	r, g := newRig(t), newGate()
	proxy, proxied := r.natsProxy()
	var caller consumer.Config
	proxied(&caller)
	fault := proxy.DropPublishes(wirefault.Match{Marker: "Semel-Reply-To", Skip: 1})
	r.run(each.handle(r.worker(), placeThen(g.pass)))
	asked := make(chan error, 1)
	go func() {
		_, err := consumer.SubmitAndWait[receipt](r.ctx(), caller.JetStream, placeOrder, "k", order{ID: "o"})
		asked <- err
	}()
	testenv.Eventually(t, "a repeat is lost", func() bool { return fault.Fired() > 0 })
	g.open()
	must(t, testenv.Receive(t, "the answer", asked))
}

func TestRepliesGoOnlyWhereTheyAreAllowed(t *testing.T) {
	t.Parallel()
	for allowed, allow := range map[string]func(string) bool{
		"_INBOX.mine": nil,
		"replies.mine": func(subject string) bool {
			if subject == "replies.other" {
				panic("boom")
			}
			return strings.HasPrefix(subject, "replies.")
		},
	} {
		t.Run(allowed, func(t *testing.T) {
			r := newRig(t)
			heard := make(chan *nats.Msg, 16)
			for _, subject := range []string{"_INBOX.mine", "replies.>"} {
				_, err := r.Conn.ChanSubscribe(subject, heard)
				must(t, err)
			}
			r.run(each.handle(r.worker(func(cfg *consumer.Config) { cfg.AllowReply = allow }), place))
			for _, to := range []string{"events.placed", "replies.other", "replies.a b", "_INBOX.mine", "replies.mine"} {
				r.publish(placeOrder, nats.Header{semel.HeaderKey: {"k"}, "semel-reply-to": {to}}, `{"id":"o"}`)
				r.waitAcked()
			}
			r.wantOnce(1)
			reply := testenv.Receive(t, "the reply", heard)
			wantEqual(t, "subject", reply.Subject, allowed)
			wantEqual(t, "reply", reply.Header.Get("Semel-Replayed")+string(reply.Data), `true{"id":"o","attempt":1}`)
			wantEqual(t, "other replies", len(heard), 0)
		})
	}
}
