package semeltest_test

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/await"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/semeltest"
	"github.com/semel/semel/tasks"
)

const day = 24 * time.Hour

// approvals declares a worker whose tasks call before, wait three days for a signal,
// and store how they ended.
func approvals(env *semeltest.Env, before func(context.Context) error) {
	env.Exec(`CREATE TABLE endings (key text, how text)`)
	const store = `INSERT INTO endings VALUES ($1, $2)`
	env.Worker("approvals", func(cfg consumer.Config) (*consumer.Worker, error) {
		cfg.OnEnd = func(ctx context.Context, tx pgx.Tx, task consumer.EndedTask) (err error) {
			if task.Message.Subject == "tasks.approve" {
				_, err = tx.Exec(ctx, store, task.Identity.Key, task.Outcome+string(task.Result))
			}
			return err
		}
		w, err := consumer.New(cfg)
		if err != nil {
			return nil, err
		}
		consumer.Handle(w, "tasks.check", func(context.Context, pgx.Tx, *consumer.Task[int]) (int, error) { return 1, nil })
		consumer.HandleLong(w, "tasks.approve", func(ctx context.Context, _ *consumer.LongTask[int]) (string, error) {
			if err := before(ctx); err != nil {
				return "", err
			}
			answer, err := await.Signal[string](ctx, "approval", 3*day)
			if errors.Is(err, await.ErrTimeout) {
				return "expired", nil
			}
			return answer, err
		})
		return w, nil
	})
}

func endings(env *semeltest.Env, want string) error {
	var got string
	err := env.Pool.QueryRow(context.Background(), `SELECT coalesce(string_agg(key || ' ' || how, ', ' ORDER BY key), '') FROM endings`).Scan(&got)
	if err == nil && got != want {
		return fmt.Errorf("the endings are [%s], want [%s]", got, want)
	}
	return err
}

func TestTheClockSignalsAndCancelsMoveWaitingTasks(t *testing.T) {
	t.Parallel()
	env := semeltest.New(t)
	approvals(env, func(ctx context.Context) error { return await.Sleep(ctx, "cool-off", day) })
	expect := func(want string, waiting int) {
		t.Helper()
		env.Run()
		if err := endings(env, want); err != nil || len(env.Parked()) != waiting {
			t.Fatalf("%v; parked %v, want %d", err, env.Parked(), waiting)
		}
	}
	told := func(got tasks.Receipt, want tasks.Status) {
		t.Helper()
		if got.Status != want {
			t.Errorf("the receipt is %s, want %s", got.Status, want)
		}
	}
	told(env.Cancel("a", "too soon"), tasks.Stored)
	for _, key := range []string{"a", "b", "c", "d"} {
		env.Submit("tasks.approve", key, 0)
	}
	expect("a cancelled", 3)
	env.Advance(day)
	expect("a cancelled", 3)
	env.Advance(3*day - time.Hour)
	told(env.Signal("b", "approval", "yes"), tasks.Delivered)
	told(env.Cancel("c", "withdrawn"), tasks.Delivered)
	expect(`a cancelled, b done"yes", c cancelled`, 1)
	env.Advance(time.Hour)
	told(env.Signal("d", "approval", "yes"), tasks.Late)
	expect(`a cancelled, b done"yes", c cancelled, d done"expired"`, 0)
}

// errSound fails a round that has held, which makes the drill name its step.
var errSound = errors.New("the round was sound")

func TestSendFillsAMailbox(t *testing.T) {
	t.Parallel()
	env := semeltest.New(t)
	env.Worker("chat", func(cfg consumer.Config) (*consumer.Worker, error) {
		w, err := consumer.New(cfg)
		if err != nil {
			return nil, err
		}
		consumer.HandleLong(w, "tasks.chat", func(ctx context.Context, task *consumer.LongTask[int]) (int, error) {
			said, err := await.Next[string](ctx, "chat", day)
			if err == nil {
				task.Emit("heard", "events.heard", said)
			}
			return 0, err
		})
		return w, nil
	})
	env.Submit("tasks.chat", "k", 0)
	env.Run()
	env.Send("k", "chat", "1", "hello")
	if again := env.Send("k", "chat", "1", "hello"); again.Status != tasks.Duplicate {
		t.Errorf("the receipt of a retry is %s", again.Status)
	}
	env.Run()
	if heard := semeltest.Emitted[string](env, "events.heard"); len(heard) != 1 || heard[0] != "hello" {
		t.Errorf("the task has heard %q", heard)
	}
}
