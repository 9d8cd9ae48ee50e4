package grpckey_test

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/semel/semel"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/dedupe/grpckey"
	"github.com/semel/semel/dedupe/httpkey"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/migrations"
	"github.com/semel/semel/outbox"
)

// TestOneKeyThroughTheChain follows a key from an HTTP request through a task, a
// handoff and a gRPC call to an effect, and duplicates every one of those.
func TestOneKeyThroughTheChain(t *testing.T) {
	t.Parallel()
	c := chain{Env: testenv.New(t), t: t}
	if err := migrations.Up(t.Context(), c.Pool, ""); err != nil {
		t.Fatal(err)
	}
	c.Exec(`CREATE TABLE writes (service text, scope text, key text, root text)`)
	c.Stream("TASKS", "tasks.>")

	var charges atomic.Int64
	provider := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		if charges.Add(1); r.Header.Get(semel.HeaderScope)+r.Header.Get(semel.HeaderRoot) != "" {
			t.Errorf("the provider saw %v", r.Header)
		}
	}))
	t.Cleanup(provider.Close)
	c.planner()
	c.booker(c.payments(provider))
	api := c.api()

	for range 2 {
		req := must(http.NewRequestWithContext(t.Context(), "POST", api.URL, nil))
		req.Header.Set(semel.HeaderKey, "trip-7")
		resp, err := api.Client().Do(req)
		if err != nil || resp.Body.Close() != nil || resp.StatusCode != http.StatusAccepted {
			t.Fatalf("got %v (%v)", resp, err)
		}
	}
	testenv.Eventually(t, "the last write", func() bool { return c.Count(`SELECT count(*) FROM writes WHERE service = 'booker'`) > 0 })
	messages := c.Messages("TASKS")
	for _, m := range messages {
		m.Header.Del(jetstream.MsgIDHeader)
		must(c.JS.PublishMsg(t.Context(), &nats.Msg{Subject: m.Subject, Header: m.Header, Data: m.Data}))
	}
	testenv.Eventually(t, "each service to see a duplicate", func() bool {
		return c.Count(`SELECT count(*) FROM semel.task_keys WHERE duplicates > 0 AND outcome = 'done'`) == 4
	})

	got := testenv.Value[string](c.Env, `SELECT string_agg(concat_ws('/', service, scope, key, root), ' ' ORDER BY service) FROM writes`)
	if want := "api/acme/trip-7/ booker/acme/trip-7/trip-7 payments/acme/trip-7/trip-7 planner/acme/trip-7/trip-7"; got != want {
		t.Errorf("the writes are %s, want %s", got, want)
	}
	if done := c.Count(`SELECT count(*) FROM semel.journal_effects WHERE key = 'trip-7' AND state = 'done'`); len(messages) != 2 || charges.Load() != 1 || done != 1 {
		t.Errorf("got %d messages, %d charges and %d records, want 2, 1 and 1", len(messages), charges.Load(), done)
	}
}

type chain struct {
	*testenv.Env
	t *testing.T
}

func write(ctx context.Context, tx pgx.Tx, service string) error {
	id := semel.FromContext(ctx)
	_, err := tx.Exec(ctx, `INSERT INTO writes VALUES ($1, $2, $3, $4)`, service, id.Scope, id.Key, id.Root)
	return err
}

func (c chain) api() *httptest.Server {
	box := must(outbox.New(outbox.Config{Name: "api"}))
	keys := must(httpkey.New(httpkey.Config{
		Pool: c.Pool, Name: "api", Logger: testenv.Logger(c.t), Scope: func(*http.Request) (string, error) { return "acme", nil },
	}))
	server := httptest.NewServer(keys.Wrap(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		tx := must(httpkey.Tx(r.Context()))
		if write(r.Context(), tx, "api") == nil && box.Handoff(r.Context(), tx, "plan", "tasks.plan", struct{}{}) == nil {
			w.WriteHeader(http.StatusAccepted)
		}
	})))
	c.t.Cleanup(server.Close)
	return server
}

func (c chain) work(name string, register func(*consumer.Worker)) {
	w := must(consumer.New(consumer.Config{
		Pool: c.Pool, JetStream: c.JS, Stream: "TASKS", Name: name, MinBackoff: 10 * time.Millisecond, Logger: testenv.Logger(c.t),
	}))
	register(w)
	var running sync.WaitGroup
	running.Go(func() {
		if err := w.Run(c.t.Context()); err != nil {
			c.t.Error(err)
		}
	})
	c.t.Cleanup(running.Wait)
}

func (c chain) planner() {
	c.work("planner", func(w *consumer.Worker) {
		consumer.Handle(w, "tasks.plan", func(ctx context.Context, tx pgx.Tx, task *consumer.Task[struct{}]) (struct{}, error) {
			task.Handoff("book", "tasks.book", task.Data)
			return struct{}{}, write(ctx, tx, "planner")
		})
	})
}

// booker fails once after its call has succeeded, and so calls again.
func (c chain) booker(payments *grpc.ClientConn) {
	var receipt atomic.Pointer[string]
	c.work("booker", func(w *consumer.Worker) {
		consumer.HandleLong(w, "tasks.book", func(ctx context.Context, task *consumer.LongTask[struct{}]) (string, error) {
			paid := invoke(grpckey.Handoff(ctx, "pay"), payments, place, "{}")
			if paid.err != nil {
				return "", semel.Definite(paid.err) // The receiver deduplicates.
			}
			if receipt.CompareAndSwap(nil, &paid.reply) {
				return "", semel.Definite(fmt.Errorf("failed after receipt %s", paid.reply))
			}
			if !paid.replayed() || paid.reply != *receipt.Load() {
				c.t.Errorf("the repeated call got %+v", paid)
			}
			return paid.reply, write(ctx, must(task.Tx(ctx)), "booker")
		})
	})
}

// payments fails once after its effect is done, and so asks for it again.
func (c chain) payments(provider *httptest.Server) *grpc.ClientConn {
	client := &http.Client{Transport: &httpkey.Transport{Base: provider.Client().Transport}}
	charge := effect.Effect[string, int]{Name: "charge", Call: func(ctx context.Context, _, in string) (int, error) {
		resp, err := client.Do(must(http.NewRequestWithContext(ctx, "POST", provider.URL, strings.NewReader(in))))
		if err != nil {
			return 0, err
		}
		defer resp.Body.Close()
		return resp.StatusCode, httpkey.Check(resp)
	}}
	keys := must(grpckey.New(grpckey.Config{
		Pool: c.Pool, Name: "payments", Logger: testenv.Logger(c.t), Trust: func(context.Context) bool { return true },
	}))
	var failed atomic.Bool
	addr := listen(c.t, func(ctx context.Context, _ *structpb.Struct) (string, error) {
		if _, err := charge.Do(ctx, "deposit", "100"); err != nil || !failed.Swap(true) {
			return "", fmt.Errorf("failed after the charge: %w", err)
		}
		return semel.NewKey(), write(ctx, must(grpckey.Tx(ctx)), "payments")
	}, grpc.UnaryInterceptor(keys.Intercept))
	return dial(c.t, addr, grpc.WithUnaryInterceptor(grpckey.Client{Propagate: true}.Intercept))
}
