package progress_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/progress"
)

func wantRefused(t *testing.T, err error, text string) {
	t.Helper()
	if class, _ := semel.Classify(err); class != semel.ClassPermanent || !strings.Contains(err.Error(), text) {
		t.Errorf("got %v, want a permanent error with %q", err, text)
	}
}

func TestWriteSaysWhatItRefuses(t *testing.T) {
	r := newRig(t)
	wantRefused(t, progress.Write(t.Context(), "text", 1), "HandleLong")
	w := r.worker(func(ctx context.Context, task *job) (string, error) {
		wantRefused(t, progress.Write(ctx, "", 1), "1 to 255 bytes")
		wantRefused(t, progress.Write(ctx, "a\nb", 1), "control characters")
		wantRefused(t, progress.Write(ctx, "text", []byte("plain")), "as a string")
		wantRefused(t, progress.Write(ctx, "text", []byte("\"\xff\"")), "UTF-8")
		wantRefused(t, progress.Write(ctx, "text", func() {}), `stream "text"`)
		_, err := effect.Transact(ctx, "note", func(ctx context.Context, _ pgx.Tx) (int, error) {
			wantRefused(t, progress.Write(ctx, "text", 1), "effect.Transact")
			return 0, nil
		})
		err = errors.Join(err, progress.Write(ctx, "text", json.RawMessage("{\n\t\"a\": \"\\u0000\"}")))
		_, txErr := task.Tx(ctx)
		wantRefused(t, progress.Write(ctx, "text", 1), "its Tx")
		return "", errors.Join(err, txErr)
	})
	consumer.Handle(w, "tasks.short", func(ctx context.Context, _ pgx.Tx, _ *consumer.Task[int]) (string, error) {
		wantRefused(t, progress.Write(ctx, "text", 1), "HandleLong")
		return "", nil
	})
	r.run(w)
	r.submit("k")
	must(t, consumer.Submit(t.Context(), r.JS, "tasks.short", "short", 0))
	r.open("k").readToEnd().want(`text: {"a":"\u0000"}`)
	r.open("short").readToEnd().want("")
}

func TestAnEventPastALimitIsDroppedAndTheTaskGoesOn(t *testing.T) {
	large := []byte(`"` + strings.Repeat("x", 64<<10-2) + `"`)
	for name, c := range map[string]struct {
		event func(i int) (string, []byte)
		fit   int
	}{
		"size":    {func(i int) (string, []byte) { return "text", append([]byte(`"`+strings.Repeat("x", i)), large[1:]...) }, 1},
		"bytes":   {func(int) (string, []byte) { return "text", large }, 255},
		"streams": {func(i int) (string, []byte) { return fmt.Sprint(i), []byte("1") }, 1000},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			r.start(func(ctx context.Context, _ *job) (string, error) {
				for i := 0; ; i++ {
					name, value := c.event(i)
					if err := progress.Write(ctx, name, value); err != nil {
						return fmt.Sprint(i, errors.Is(err, progress.ErrFull)), nil
					}
				}
			})
			if p := r.open("k").readToEnd(); p.events != c.fit || string(p.state.Result) != fmt.Sprintf(`"%d true"`, c.fit) {
				t.Errorf("got %d events and the result %s, want %d", p.events, p.state.Result, c.fit)
			}
		})
	}
}

func TestEventsShareTheirCommits(t *testing.T) {
	r, start := newRig(t), time.Now()
	r.start(func(ctx context.Context, _ *job) (string, error) {
		for i := range 300 {
			time.Sleep(time.Millisecond)
			if err := progress.Write(ctx, "n", i); err != nil {
				return "", err
			}
		}
		return "", nil
	})
	p := r.open("k").readToEnd()
	most := 2 + int(time.Since(start)/(100*time.Millisecond))
	if commits := r.Count(`SELECT count(DISTINCT xmin::text) FROM semel.progress_events`); p.events != 300 || commits > most {
		t.Errorf("%d events took %d commits, want 300 in at most %d", p.events, commits, most)
	}
}

func TestATaskDoesNotEndWithoutItsProgress(t *testing.T) {
	r := newRig(t)
	r.Exec(`ALTER TABLE semel.progress_events ADD CONSTRAINT broken CHECK (false)`)
	runs := make(chan int, 1000)
	r.start(func(ctx context.Context, task *job) (string, error) {
		runs <- task.Attempt
		return "", say(ctx, "text", "a b")
	})
	testenv.Receive(t, "the first run", runs)
	if attempt := testenv.Receive(t, "the second run", runs); attempt != 1 {
		t.Errorf("the second run is attempt %d, want none spent", attempt)
	}
	r.Exec(`ALTER TABLE semel.progress_events DROP CONSTRAINT broken`)
	r.open("k").readToEnd().want("text: a b")
}
