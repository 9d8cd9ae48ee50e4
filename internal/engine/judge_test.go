package engine

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/ledger"
	"github.com/semel/semel/internal/store"
)

func TestJudgeFollowsTheTableOfFailureClasses(t *testing.T) {
	e := &Engine{Config: Config{MaxAttempts: 3, MinBackoff: time.Second, MaxBackoff: time.Minute}}
	broken, deadlock := errors.New("broken"), &pgconn.PgError{Code: "40P01"}
	for name, c := range map[string]struct {
		err                  error
		progress             store.Progress
		long, lost, stopping bool
		want                 string
		leastWait            time.Duration
	}{
		"error":                   {err: broken, want: "retrying failed spent", leastWait: 750 * time.Millisecond},
		"last attempt":            {err: broken, progress: store.Progress{Attempts: 2}, want: "dead failed spent"},
		"panic":                   {err: &Panic{Value: 1}, want: "retrying panic spent"},
		"retry after":             {err: semel.RetryAfter(time.Hour, broken), want: "retrying failed spent", leastWait: time.Hour},
		"permanent":               {err: semel.Permanent(broken), want: "dead permanent spent"},
		"snooze":                  {err: semel.Snooze(time.Hour), progress: store.Progress{Attempts: 2}, want: "retrying snoozed free", leastWait: time.Hour},
		"shutdown":                {err: context.Canceled, stopping: true, want: "retrying interrupted free"},
		"unknown in a shutdown":   {err: semel.Unknown(broken), stopping: true, want: "held unclassified spent"},
		"deadlock":                {err: deadlock, want: "retrying interrupted free"},
		"deadlock every time":     {err: deadlock, progress: store.Progress{Stalls: maxStalls}, want: "retrying failed spent"},
		"lost connection":         {err: io.EOF, lost: true, long: true, want: "retrying interrupted free"},
		"own deadline":            {err: context.DeadlineExceeded, lost: true, want: "retrying failed spent"},
		"long, timeout":           {err: context.DeadlineExceeded, long: true, want: "held unclassified spent"},
		"long, flattened timeout": {err: errors.New("get: i/o timeout"), long: true, want: "held unclassified spent"},
		"long, definite timeout":  {err: semel.Definite(context.DeadlineExceeded), long: true, want: "retrying failed spent"},
		"abandon":                 {err: semel.Abandon(broken), want: "retrying abandoning free"},
		"abandon from an undo":    {err: semel.Abandon(broken), progress: store.Progress{Abandoning: true}, want: "retrying failed spent"},
		"bad text":                {err: &pgconn.PgError{Code: "22021"}, want: "dead permanent spent"},
		"bad message":             {err: Dead(store.ReasonBadMessage, broken), stopping: true, want: "dead bad_message spent"},
		"transaction ended":       {err: &pgconn.PgError{Code: store.CodeTxEnded}, want: "held tx_ended free"},
		"lease lost":              {err: &pgconn.PgError{Code: store.CodeLeaseLost}, want: "retrying interrupted free"},
		"disk full":               {err: &pgconn.PgError{Code: "53100"}, want: "retrying interrupted free"},
		"idle for too long":       {err: &pgconn.PgError{Code: "25P03"}, lost: true, want: "retrying failed spent"},
		"open effect passed by":   {err: ledger.ErrUnreached, want: "retrying effect_unknown spent"},
		"passed by again":         {err: ledger.ErrUnreached, progress: store.Progress{Attempts: 2}, want: "held effect_unknown spent"},
		"look-alike":              {err: &ledger.Stop{State: store.Held, Reason: store.ReasonLookAlike, Err: broken}, want: "held look_alike free"},
		"ledger is away":          {err: ledger.Interrupted(semel.Unknown(broken)), want: "retrying interrupted free"},
		"long, failed dial":       {err: &net.OpError{Op: "dial", Err: broken}, long: true, want: "retrying failed spent"},
	} {
		ctx, cancel := context.WithCancel(t.Context())
		if c.stopping {
			cancel()
		}
		h := new(Handler)
		if c.long {
			h.Long = func(context.Context, *Run) error { return nil }
		}
		p := e.judge(ctx, h, &Task{progress: c.progress}, &failure{stage: running, err: fmt.Errorf("wrapped: %w", c.err), lost: c.lost})
		cancel()
		if got := fmt.Sprint(p.State, " ", p.Reason, " ", map[bool]string{true: "spent", false: "free"}[p.Spend]); got != c.want || p.Wait < c.leastWait {
			t.Errorf("%s: got %s after %s, want %s after %s or more", name, got, p.Wait, c.want, c.leastWait)
		}
	}
}
