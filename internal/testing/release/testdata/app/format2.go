//go:build !format1

package main

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/semel/semel/await"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/tasks"
)

func init() {
	maps.Copy(steps, map[string]step{
		"sleep": func(ctx context.Context, _ *task, _ string) (string, error) {
			return "slept", await.Sleep(ctx, "sleep", time.Hour)
		},
		"signal": func(ctx context.Context, _ *task, name string) (string, error) {
			return await.Signal[string](ctx, name, 0)
		},
		"signal-or-timeout": func(ctx context.Context, _ *task, name string) (string, error) {
			payload, err := await.Signal[string](ctx, name, time.Hour)
			if errors.Is(err, await.ErrTimeout) {
				return "timeout", nil
			}
			return payload, err
		},
		"first": func(ctx context.Context, _ *task, name string) (string, error) {
			winner, err := await.First(ctx, "first", await.OnSignal[string](name, nil), await.After(time.Hour))
			return fmt.Sprint("winner-", winner), err
		},
		"emit-now": func(ctx context.Context, t *task, subject string) (string, error) {
			return "", await.Emit(ctx, subject, subject, t.Key+" "+subject)
		},
		// The argument is a list such as main=memo,other=fail: each child's consumer, and its one step.
		"children": func(ctx context.Context, _ *task, list string) (string, error) {
			var children []*await.Child[string]
			for i, child := range strings.Split(list, ",") {
				to, script, _ := strings.Cut(child, "=")
				children = append(children, await.Start[string](ctx, fmt.Sprint(i), "tasks."+to+".long", script))
			}
			results, err := await.All(ctx, children...)
			return strings.Join(results, " "), err
		},
		// The limit lets one call through in an hour.
		"limited": func(ctx context.Context, _ *task, _ string) (string, error) {
			return effect.LimitedMemo(ctx, effect.Limit{Name: "hourly", PerSecond: 1.0 / 3600}, "limited", func(ctx context.Context) (string, error) {
				return ask(ctx, "limited", key(ctx))
			})
		},
		// It hangs while it has the limit's only permit.
		"permit": func(ctx context.Context, t *task, _ string) (string, error) {
			return effect.LimitedMemo(ctx, effect.Limit{Name: "alone", AtOnce: 1}, "permit", func(ctx context.Context) (string, error) {
				return steps["hang"](ctx, t, "")
			})
		},
	})
}

func extendConfig(cfg *consumer.Config) {
	cfg.OnEnd = func(ctx context.Context, tx pgx.Tx, t consumer.EndedTask) error {
		// Format 1 has no hook, so leave out the endings that it can come to by itself.
		if t.Outcome != "cancelled" && t.Outcome != "discarded" {
			return nil
		}
		return write(ctx, tx, t.Outcome+" "+t.Identity.Key)
	}
	if strings.HasPrefix(cfg.Name, "ordered") {
		cfg.OrderingKey = func(m consumer.Message) (string, error) {
			orderingKey, _, _ := strings.Cut(m.Get("Idempotency-Key"), ".")
			return orderingKey, nil
		}
	}
}

func extendDoors(doors map[string]door, pool *pgxpool.Pool) error {
	client, err := tasks.New(tasks.Config{Pool: pool})
	doors["signal"] = func(ctx context.Context, name string) (string, error) {
		receipt, err := client.Signal(ctx, nil, key(ctx), name, name+"-payload")
		return string(receipt.Status), err
	}
	doors["tools"] = toolsDoor(pool)
	doors["cancel"] = func(ctx context.Context, _ string) (string, error) {
		receipt, err := client.Cancel(ctx, nil, key(ctx), "withdrawn")
		return string(receipt.Status), err
	}
	return err
}
