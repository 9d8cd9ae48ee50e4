package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/outbox"
)

// A task's payload is a script: steps with spaces between them, each "name" or
// "name:argument". Its result is what the steps returned.
type task = consumer.Task[string]

type step func(ctx context.Context, t *task, argument string) (string, error)

var steps = map[string]step{
	"fail":    untilMended(semel.RetryAfter(time.Hour, errors.New("not mended yet"))), // So that it holds still.
	"die":     untilMended(semel.Permanent(errors.New("not mended yet"))),
	"snooze":  untilMended(semel.Snooze(time.Hour)),
	"abandon": untilMended(semel.Abandon(errors.New("not wanted"))),
	"hang": func(ctx context.Context, _ *task, _ string) (string, error) {
		if !*mended {
			<-ctx.Done()
		}
		return "", ctx.Err()
	},
	"memo": func(ctx context.Context, _ *task, _ string) (string, error) {
		return effect.Memo(ctx, "memo", func(ctx context.Context) (string, error) { return ask(ctx, "memo", key(ctx)) })
	},
	"call": func(ctx context.Context, _ *task, what string) (string, error) {
		return plain.Do(ctx, what, call{what, key(ctx)})
	},
	"fallback": func(ctx context.Context, _ *task, _ string) (string, error) {
		if paid, err := flaky.Do(ctx, "first", call{"first", key(ctx)}); err == nil {
			return paid, nil
		}
		return plain.Do(ctx, "second", call{"second", key(ctx)})
	},
	"both": func(ctx context.Context, _ *task, _ string) (string, error) {
		one, failure := flaky.Do(ctx, "first", call{"first", key(ctx)})
		two, err := plain.Do(ctx, "second", call{"second", key(ctx)})
		return one + " " + two, errors.Join(failure, err)
	},
	"pausing": func(ctx context.Context, _ *task, what string) (string, error) {
		return pausing.Do(ctx, what, call{what, key(ctx)})
	},
	"guarded": func(ctx context.Context, _ *task, likeness string) (string, error) {
		return guarded.Do(ctx, "guarded", call{likeness, key(ctx)})
	},
	// It makes the call under a key that is not its task's.
	"borrow": func(ctx context.Context, _ *task, other string) (string, error) {
		ctx = semel.WithKey(ctx, other)
		if _, err := effect.Memo(ctx, "memo", func(ctx context.Context) (string, error) { return ask(ctx, "memo", other) }); err != nil {
			return "", err
		}
		return plain.Do(ctx, "charge", call{"charge", other})
	},
	"emit": func(_ context.Context, t *task, subject string) (string, error) {
		t.Emit(subject, subject, t.Key+" "+subject)
		return "", nil
	},
	"emit-in-order": func(_ context.Context, t *task, subject string) (string, error) {
		t.Emit(subject, subject, t.Key+" "+subject, outbox.OrderingKey(t.Key))
		return "", nil
	},
	"emit-later": func(_ context.Context, t *task, subject string) (string, error) {
		t.Emit(subject, subject, t.Key+" "+subject, outbox.Delay(time.Hour))
		return "", nil
	},
	"burst": func(_ context.Context, t *task, subject string) (string, error) {
		for i := range 20 {
			t.Emit(fmt.Sprint(i), subject, fmt.Sprint(t.Key, " ", i))
		}
		return "", nil
	},
	"handoff": func(_ context.Context, t *task, to string) (string, error) {
		t.Handoff(to, "tasks."+to+".long", "call:charge")
		return "", nil
	},
}

func untilMended(err error) step {
	return func(context.Context, *task, string) (string, error) {
		if *mended {
			return "", nil
		}
		return "", err
	}
}

func key(ctx context.Context) string { return semel.FromContext(ctx).Key }

func follow(ctx context.Context, t *task) (string, error) {
	var results []string
	for _, word := range strings.Fields(t.Data) {
		name, argument, _ := strings.Cut(word, ":")
		do, ok := steps[name]
		if !ok {
			return "", semel.Permanent(fmt.Errorf("no step is called %q", name))
		}
		result, err := do(ctx, t, argument)
		if err != nil {
			return "", err
		}
		results = append(results, strings.Fields(result)...)
	}
	return strings.Join(results, " "), nil
}

// finish leaves a row and an event.
func finish(ctx context.Context, tx pgx.Tx, t *task, result string) (string, error) {
	fact := strings.TrimSpace(t.Key + " " + result)
	t.Emit("finished", "events.finished", fact)
	return result, write(ctx, tx, "row "+fact)
}

func work(ctx context.Context, pool *pgxpool.Pool, name string) error {
	conn, err := nats.Connect(os.Getenv("NATS_URL"))
	if err != nil {
		return err
	}
	defer conn.Close()
	js, err := jetstream.New(conn)
	if err != nil {
		return err
	}
	cfg := consumer.Config{
		Pool: pool, JetStream: js, Stream: "TASKS", Name: name, Subjects: []string{"tasks." + name + ".>"},
		Lease: *lease, Retention: time.Hour, MaxAttempts: 1000, MinBackoff: 500 * time.Millisecond, MaxBackoff: time.Second,
		Effects: []effect.Declared{plain, pausing, guarded},
	}
	extendConfig(&cfg)
	w, err := consumer.New(cfg)
	if err != nil {
		return err
	}
	consumer.Handle(w, "tasks."+name+".short", func(ctx context.Context, tx pgx.Tx, t *task) (string, error) {
		result, err := follow(ctx, t)
		if err != nil {
			return "", err
		}
		return finish(ctx, tx, t, result)
	})
	consumer.HandleLong(w, "tasks."+name+".long", func(ctx context.Context, t *consumer.LongTask[string]) (string, error) {
		result, err := follow(ctx, &t.Task)
		if err != nil {
			return "", err
		}
		tx, err := t.Tx(ctx)
		if err != nil {
			return "", err
		}
		return finish(ctx, tx, &t.Task, result)
	})
	if *mended {
		consumer.Handle(w, "tasks."+name+".new", func(ctx context.Context, tx pgx.Tx, t *task) (string, error) {
			return finish(ctx, tx, t, "")
		})
	}
	return w.Run(ctx)
}
