package await_test

import (
	"bytes"
	"context"
	"encoding/gob"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/await"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/tasks"
)

type lossy struct {
	ID    string
	cents int
}

type gobCodec struct{}

func (gobCodec) Marshal(v any) ([]byte, error) {
	var out bytes.Buffer
	err := gob.NewEncoder(&out).Encode(v)
	return out.Bytes(), err
}

func (gobCodec) Unmarshal(data []byte, v any) error {
	return gob.NewDecoder(bytes.NewReader(data)).Decode(v)
}

func (r *rig) wantDead(key, cause string) {
	r.t.Helper()
	if got := r.waitPhase(key, tasks.Dead).Error; !strings.Contains(got, cause) {
		r.t.Errorf("%s is dead of %q, want %q", key, got, cause)
	}
}

func TestChildrenAndMessagesUseTheHandlersCodec(t *testing.T) {
	r := newRig(t)
	w := r.worker(approval)
	double := func(_ context.Context, _ pgx.Tx, task *consumer.Task[int]) (int, error) { return 2 * task.Data, nil }
	consumer.Handle(w, "tasks.gob", double, consumer.WithCodec(gobCodec{}))
	consumer.Handle(w, "tasks.json", double)
	consumer.HandleLong(w, "tasks.parent", func(ctx context.Context, task *job) (string, error) {
		emitErr := await.Emit(ctx, "asked", "events.asked", task.Data)
		typed, raw := await.Start[int](ctx, "typed", "tasks.gob", task.Data), await.Start[[]byte](ctx, "raw", "tasks.json", []byte("4"))
		first, firstErr := typed.Result(ctx)
		second, secondErr := raw.Result(ctx)
		return fmt.Sprintf("%d %s", first, second), errors.Join(emitErr, firstErr, secondErr)
	}, consumer.WithCodec(gobCodec{}))
	r.run(w)
	payload, err := gobCodec{}.Marshal(21)
	must(t, errors.Join(err, consumer.Submit(t.Context(), r.JS, "tasks.parent", "k", payload)))

	var result string
	must(t, gobCodec{}.Unmarshal(r.waitPhase("k", tasks.Done).Result, &result))
	wantEqual(t, "the result", result, "42 8")
	r.waitCount(0, `SELECT count(*) FROM semel.relay_unsent`)
	wantEqual(t, "the message", string(r.Messages("EVENTS")[0].Data), string(payload))
}

func TestAChildWithNoResultIsNotReadAsZero(t *testing.T) {
	r := newRig(t)
	w := r.worker(func(ctx context.Context, task *job) (string, error) {
		if task.Data == 0 {
			_, err := await.Start[struct{}](ctx, "audit", "tasks.audit", 1).Result(ctx)
			return "audited", err
		}
		cents, err := await.Start[int](ctx, "price", "tasks.audit", 1).Result(ctx)
		return fmt.Sprint(cents), err
	})
	consumer.Handle(w, "tasks.audit", func(context.Context, pgx.Tx, *consumer.Task[int]) (struct{}, error) { return struct{}{}, nil })
	r.run(w)
	r.submit("needs none", 0)
	r.submit("needs one", 1)
	r.wantResult("needs none", "audited")
	r.wantDead("needs one", "its handler gave none")
}

func TestALossyMessageIsRefusedUnlessItHasBeenSent(t *testing.T) {
	r := newRig(t)
	var cents atomic.Int32
	r.run(r.worker(func(ctx context.Context, _ *job) (string, error) {
		if err := await.Emit(ctx, "asked", "events.asked", lossy{"a", int(cents.Load())}); err != nil {
			return "", err
		}
		return "slept", await.Sleep(ctx, "a while", time.Hour)
	}))
	r.submit("under way", 0)
	r.waitPhase("under way", tasks.Waiting)
	cents.Store(500)
	r.pass(time.Hour)
	r.submit("new", 0)
	r.wantDead("new", "lossy.cents would be lost")
	r.wantResult("under way", "slept")
}

func TestAnEarlySignalForAnotherTypeIsNoDenial(t *testing.T) {
	r := newRig(t)
	_, err := r.tasks.Signal(t.Context(), nil, "k", "approval", lossy{"a", 500})
	wantEqual(t, "a lossy signal is refused", errors.Is(err, tasks.ErrBadSignal), true)

	payloads := []string{`{"approve":true}`, `null`, `{}`}
	for _, payload := range payloads {
		_, err := r.tasks.Signal(t.Context(), nil, payload, "approval", []byte(payload))
		must(t, err)
		r.submit(payload, 0)
	}
	r.run(r.worker(approval))
	for _, key := range payloads {
		r.waitPhase(key, tasks.Waiting)
		r.signal(key, "approval", yes, tasks.Delivered)
		r.wantResult(key, "true")
	}
}
