package telemetry_test

import (
	"bytes"
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
	"github.com/semel/semel/await"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/effect/httpmemo"
	"github.com/semel/semel/internal/testing/testenv"
)

type sharedBuffer struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (b *sharedBuffer) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.Write(p)
}

func (b *sharedBuffer) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.String()
}

func TestASecretInAFailedCallsURLReachesNothing(t *testing.T) {
	const secret = "hunter2"
	r := newRig(t)
	provider := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		if req.URL.Path == "/echo" {
			http.Error(w, req.RequestURI+" is busy", http.StatusServiceUnavailable)
			return
		}
		panic(http.ErrAbortHandler)
	}))
	defer provider.Close()
	get := func(ctx context.Context, client *http.Client, path string) (string, error) {
		req, _ := http.NewRequestWithContext(ctx, http.MethodGet, strings.Replace(provider.URL, "//", "//"+secret+":@", 1)+path+"?key="+secret, nil)
		resp, err := client.Do(req)
		if err != nil {
			return "", err
		}
		defer resp.Body.Close()
		body, err := io.ReadAll(resp.Body)
		return string(body), err
	}
	call := func(ctx context.Context) (string, error) { return get(ctx, provider.Client(), "/charge") }
	charge := effect.Effect[int, string]{Name: "charge", Call: func(ctx context.Context, _ string, _ int) (string, error) { return call(ctx) }}

	var log, hooks sharedBuffer
	var err error
	r.worker, err = consumer.New(consumer.Config{
		Pool: r.Pool, JetStream: r.JS, Stream: "TASKS", Name: "agent", MaxAttempts: 1, TracerProvider: r.traces,
		Logger: slog.New(slog.NewJSONHandler(&log, &slog.HandlerOptions{Level: slog.LevelDebug})),
		OnDead: func(_ context.Context, _ pgx.Tx, task consumer.DeadTask) error {
			_, err := fmt.Fprintln(&hooks, task.Err)
			return err
		},
	})
	r.must(err)
	consumer.Handle(r.worker, "tasks.short", func(ctx context.Context, _ pgx.Tx, _ *consumer.Task[string]) (string, error) { return call(ctx) })
	consumer.HandleLong(r.worker, "tasks.long", func(ctx context.Context, task *consumer.LongTask[string]) (string, error) {
		switch task.Key {
		case "effect":
			return charge.Do(ctx, "fee", 1)
		case "memo":
			return effect.Memo(ctx, "quote", call)
		case "panic":
			_, err := call(ctx)
			panic(err)
		case "child":
			return await.Start[string](ctx, "part", "tasks.short", "").Result(ctx)
		}
		_, failure := effect.Memo(ctx, "quote", call)
		page, _ := get(httpmemo.Name(ctx, "model"), &http.Client{Transport: &httpmemo.Transport{}}, "/echo")
		if cause, ok := errors.AsType[*url.Error](failure); !ok || cause.Op != "Get" || !errors.Is(failure, io.EOF) || page != "/echo?REDACTED is busy\n" {
			t.Errorf("a run has the failure %v and the page %q", failure, page)
		}
		if err := await.Sleep(ctx, "nap", 50*time.Millisecond); err != nil {
			return "", err
		}
		return "", semel.Permanent(fmt.Errorf("connect to %q after: %v", "postgres://app:"+secret+"@db/shop", failure)) //nolint:errorlint // Only its text is left.
	})
	r.run()

	var replies []error
	for key, subject := range map[string]string{"short": "tasks.short", "effect": "tasks.long", "memo": "tasks.long", "panic": "tasks.long", "child": "tasks.long", "replayed": "tasks.long"} {
		ctx, cancel := context.WithTimeout(t.Context(), testenv.Timeout)
		_, err := consumer.SubmitAndWait[string](ctx, r.JS, subject, key, "")
		cancel()
		if replies = append(replies, err); !errors.Is(err, semel.ErrParked) || !strings.Contains(err.Error(), "/charge?REDACTED") {
			t.Errorf("the reply for %s is %v", key, err)
		}
	}
	places := map[string]string{"the log": log.String(), "the hook": hooks.String(), "the replies": fmt.Sprint(replies), "the spans": fmt.Sprint(r.spans.GetSpans())}
	for _, table := range testenv.Value[[]string](r.Env, `SELECT array_agg(tablename::text) FROM pg_tables WHERE schemaname = 'semel'`) {
		places[table] = testenv.Value[string](r.Env, `SELECT coalesce(string_agg(t::text, ' '), '') FROM semel.`+table+` t`)
	}
	for place, text := range places {
		if strings.Contains(text, secret) || strings.Contains(text, hex.EncodeToString([]byte(secret))) {
			t.Errorf("the secret is in %s", place)
		}
	}
}
