package parkedcases

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strconv"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/effect"
)

type order struct {
	Cents int `json:"cents"`
}

type payment struct {
	Key   string `json:"key"`
	Cents int    `json:"cents"`
}

// fault is the case's reason until it is mended.
func (c *Case) fault() string {
	if c.mended.Load() {
		return ""
	}
	return c.Reason
}

func (c *Case) short(ctx context.Context, tx pgx.Tx, task *consumer.Task[order]) (string, error) {
	if _, err := tx.Exec(ctx, `INSERT INTO orders VALUES ($1, '')`, task.Key); err != nil {
		return "", err
	}
	switch c.fault() {
	case "failed":
		return "", errors.New("the warehouse has no such item")
	case "panic":
		panic("the basket is nil")
	case "permanent", "dead_hook":
		return "", semel.Permanent(errors.New("the customer's account is closed"))
	case "snoozed":
		return "", semel.Snooze(time.Hour)
	case "bad_message":
		task.Emit("placed", "events.not a subject", task.Data)
	case "tx_ended":
		_, err := tx.Conn().Exec(ctx, `COMMIT`) // The transaction itself refuses this.
		return "", err
	case "too_old": // An unsent message would keep the key from being purged.
	case "no_listener":
		task.Handoff("placed", c.outSubject(), task.Data)
	case "no_stream", "too_large", "refused", "no_answer":
		task.Emit("placed", c.outSubject(), task.Data)
	default:
		task.Emit("placed", "events.placed", task.Data)
	}
	return "placed", nil
}

func (c *Case) long(ctx context.Context, task *consumer.LongTask[order], charge effect.Effect[payment, string], halt func()) (string, error) {
	switch c.fault() {
	case "interrupted":
		halt()
		<-ctx.Done()
		return "", ctx.Err()
	case "unclassified":
		return "", fmt.Errorf("ask the warehouse: %w", io.ErrUnexpectedEOF)
	case "paused":
		return "", c.runIntoPause(ctx)
	case "limited":
		return "", exceedLimit(ctx)
	case "misread":
		return "", readRenamedField(ctx, task.Attempt)
	case "unreached_call":
		if task.Attempt > 1 {
			return "", nil
		}
	}
	cents, err := effect.Memo(ctx, "quote", func(context.Context) (int, error) { return task.Data.Cents, nil })
	if err != nil {
		return "", err
	}
	id, err := charge.Do(ctx, "deposit", payment{task.Key, cents})
	if errors.Is(err, effect.ErrPaused) && c.fault() != "" {
		halt()
	}
	if err != nil {
		return "", err
	}
	switch c.fault() {
	case "unreached_call":
		return "", errors.New("the warehouse is away")
	case "abandoning":
		halt()
		fallthrough
	case "undo_failed":
		return "", semel.Abandon(errors.New("the item is sold out"))
	}
	tx, err := task.Tx(ctx)
	if err == nil {
		_, err = tx.Exec(ctx, `INSERT INTO orders VALUES ($1, $2)`, task.Key, id)
	}
	task.Emit("placed", "events.placed", task.Data)
	return id, err
}

func exceedLimit(ctx context.Context) (err error) {
	hourly := effect.Limit{Name: "model", PerSecond: 1.0 / 3600}
	for turn := 0; err == nil; turn++ {
		_, err = effect.LimitedMemo(ctx, hourly, fmt.Sprint("turn-", turn), func(context.Context) (int, error) { return turn, nil })
	}
	return err
}

// readRenamedField stores a memo as one release would, and reads it as the next.
// readRenamedField stores a memo in the first attempt, and reads it as another type in the next.
func readRenamedField(ctx context.Context, attempt int) error {
	type renamed struct{ Amount int }
	if attempt == 1 {
		_, err := effect.Memo(ctx, "price", func(context.Context) (order, error) { return order{Cents: 100}, nil })
		return errors.Join(err, errors.New("the warehouse is away"))
	}
	_, err := effect.Memo(ctx, "price", func(context.Context) (renamed, error) { return renamed{Amount: 100}, nil })
	return err
}

func (c *Case) onDead(context.Context, pgx.Tx, consumer.DeadTask) error {
	if c.fault() == "dead_hook" {
		return errors.New("the table of alerts is missing")
	}
	return nil
}

// charge has a name for each case, since pauses and look-alikes go by name. Its
// output is the charge's id: "ch-" and the key.
func (c *Case) charge() effect.Effect[payment, string] {
	pool := c.lab.Pool
	e := effect.Effect[payment, string]{
		Name: "charge-" + c.Reason,
		Call: func(ctx context.Context, _ string, in payment) (string, error) {
			fault := c.fault()
			if fault == "effect_paused" && !strings.HasSuffix(in.Key, "-first") {
				return "", semel.Definite(errors.New("503 Service Unavailable"))
			}
			_, err := pool.Exec(context.WithoutCancel(ctx), `INSERT INTO charges VALUES ($1, 'ch-' || $1)`, in.Key)
			if strings.HasPrefix(fault, "effect_") {
				err = errors.New("504 Gateway Timeout")
			}
			return "ch-" + in.Key, err
		},
		Undo: func(ctx context.Context, _ string, in payment, _ string) error {
			if c.fault() == "undo_failed" {
				return semel.Permanent(errors.New("refunds are switched off"))
			}
			_, err := pool.Exec(ctx, `INSERT INTO refunds VALUES ($1)`, in.Key)
			return err
		},
	}
	if c.Reason == "effect_unknown" {
		e.Timeout, e.Settle = time.Second, time.Millisecond // Resolving it as absent waits for both.
	}
	switch c.fault() {
	case "effect_paused":
		e.PauseAfter = 1
	case "effect_partial":
		e.Timeout, e.Settle = time.Second, time.Millisecond
		e.Lookup = func(context.Context, string, payment) (string, effect.Status, error) { return "", effect.Partial, nil }
	}
	if c.Reason == "look_alike" {
		e.LookAlike = &effect.LookAlike[payment]{Window: time.Hour, Exact: func(in payment) []string { return []string{strconv.Itoa(in.Cents)} }}
	}
	return e
}
