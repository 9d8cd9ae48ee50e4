package task

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/journal"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

func TestDecisionFollowsTheTableOfFailureClasses(t *testing.T) {
	e := &Engine{Config: Config{MaxAttempts: 3, MinBackoff: time.Second, MaxBackoff: time.Minute}}
	broken, deadlock := errors.New("broken"), &pgconn.PgError{Code: "40P01"}
	parking := &journal.Parking{Waits: []pg.ID{{1}}, Err: broken}
	decided := map[string]bool{}
	for name, c := range map[string]struct {
		err                          error
		progress                     Progress
		long, lost, stopping, silent bool
		want                         string
		leastWait                    time.Duration
	}{
		"error":                    {err: broken, want: "retrying failed spent", leastWait: 750 * time.Millisecond},
		"last attempt":             {err: broken, progress: Progress{Attempts: 2}, want: "dead failed spent"},
		"panic":                    {err: &Panic{Value: 1}, want: "retrying panic spent"},
		"retry after":              {err: semel.RetryAfter(time.Hour, broken), want: "retrying failed spent", leastWait: time.Hour},
		"permanent":                {err: semel.Permanent(broken), want: "dead permanent spent"},
		"snooze":                   {err: semel.Snooze(time.Hour), progress: Progress{Attempts: 2}, want: "retrying snoozed free", leastWait: time.Hour},
		"shutdown":                 {err: context.Canceled, stopping: true, want: "retrying interrupted free"},
		"unknown in a shutdown":    {err: semel.Unknown(broken), stopping: true, want: "held unclassified spent"},
		"deadlock":                 {err: deadlock, want: "retrying interrupted free"},
		"deadlock every time":      {err: deadlock, progress: Progress{Stalls: maxStalls}, want: "retrying failed spent"},
		"lost connection":          {err: io.EOF, lost: true, long: true, want: "retrying interrupted free"},
		"own deadline":             {err: context.DeadlineExceeded, lost: true, want: "retrying failed spent"},
		"long, timeout":            {err: context.DeadlineExceeded, long: true, want: "held unclassified spent"},
		"long, flattened timeout":  {err: errors.New("get: i/o timeout"), long: true, want: "held unclassified spent"},
		"long, definite timeout":   {err: semel.Definite(context.DeadlineExceeded), long: true, want: "retrying failed spent"},
		"abandon":                  {err: semel.Abandon(broken), want: "retrying abandoning free"},
		"abandon from an undo":     {err: semel.Abandon(broken), progress: Progress{Abandoning: true}, want: "retrying failed spent"},
		"bad text":                 {err: &pgconn.PgError{Code: "22021"}, want: "dead permanent spent"},
		"bad message":              {err: Fatal(schema.ReasonBadMessage, broken), stopping: true, want: "dead bad_message spent"},
		"transaction ended":        {err: &pgconn.PgError{Code: pg.CodeTxEnded}, want: "held tx_ended free"},
		"lease lost":               {err: &pgconn.PgError{Code: pg.CodeLeaseLost}, want: "retrying interrupted free"},
		"disk full":                {err: &pgconn.PgError{Code: "53100"}, want: "retrying interrupted free"},
		"idle for too long":        {err: &pgconn.PgError{Code: "25P03"}, lost: true, want: "retrying failed spent"},
		"open effect passed by":    {err: journal.ErrUnreached, want: "retrying effect_unknown spent"},
		"passed by again":          {err: journal.ErrUnreached, progress: Progress{Attempts: 2}, want: "held effect_unknown spent"},
		"look-alike":               {err: &journal.Stop{State: schema.Held, Reason: schema.ReasonLookAlike, Err: broken}, want: "held look_alike free"},
		"ledger is away":           {err: journal.Interrupted(semel.Unknown(broken)), want: "retrying interrupted free"},
		"deadline, silent server":  {err: context.DeadlineExceeded, lost: true, silent: true, want: "retrying interrupted free"},
		"long, cut off once":       {err: context.DeadlineExceeded, lost: true, long: true, want: "retrying interrupted free"},
		"long, cut off again":      {err: context.DeadlineExceeded, lost: true, long: true, progress: Progress{Stalls: 1}, want: "retrying failed spent"},
		"transaction_timeout":      {err: &pgconn.PgError{Code: "25P04"}, lost: true, want: "retrying failed spent"},
		"the same, flattened":      {err: errors.New((&pgconn.PgError{Code: "25P04"}).Error()), lost: true, want: "retrying failed spent"},
		"statement_timeout":        {err: &pgconn.PgError{Code: "57014"}, want: "retrying failed spent"},
		"temp_file_limit":          {err: &pgconn.PgError{Code: "53400"}, want: "retrying failed spent"},
		"read-only":                {err: &pgconn.PgError{Code: "25006"}, want: "retrying interrupted free"},
		"table was altered":        {err: &pgconn.PgError{Code: "0A000", Routine: "RevalidateCachedQuery"}, want: "retrying interrupted free"},
		"last panic":               {err: &Panic{Value: 1}, progress: Progress{Attempts: 2}, want: "dead panic spent"},
		"wait":                     {err: &mustWait{Parking: parking}, stopping: true, want: "waiting waiting free"},
		"wait, sender uncommitted": {err: &mustWait{Parking: &journal.Parking{Unsure: true, Err: broken}}, want: "retrying waiting free", leastWait: unsureWait},
		"wait, and an outage":      {err: &mustWait{Parking: parking, other: journal.Interrupted(broken)}, want: "retrying interrupted free"},
		"long, failed dial":        {err: &net.OpError{Op: "dial", Err: broken}, long: true, want: "retrying failed spent"},
	} {
		d := e.decide(evidence{
			failure:  &failure{stage: running, err: fmt.Errorf("wrapped: %w", c.err), lost: c.lost},
			progress: c.progress, long: c.long, stopped: c.stopping, silent: c.silent,
		})
		decided[fmt.Sprint(d.Next, " ", d.Reason)] = true
		got := fmt.Sprint(d.Next, " ", d.Reason, " ", map[bool]string{true: "spent", false: "free"}[d.cost == attempt])
		if got != c.want || d.After < c.leastWait {
			t.Errorf("%s: got %s after %s, want %s after %s or more", name, got, d.After, c.want, c.leastWait)
		}
	}
	if drawn := drawnDecisions(t); !maps.Equal(drawn, decided) {
		t.Errorf("the diagram has %q, and the table %q", slices.Sorted(maps.Keys(drawn)), slices.Sorted(maps.Keys(decided)))
	}
}

// drawnDecisions reads the arrows from running to a parked state off the diagram.
func drawnDecisions(t *testing.T) map[string]bool {
	page, err := os.ReadFile("../../docs/architecture.md")
	if err != nil {
		t.Fatal(err)
	}
	drawn := map[string]bool{}
	for _, arrow := range regexp.MustCompile(`running --> (retrying|waiting|held|dead): (.*)`).FindAllStringSubmatch(string(page), -1) {
		for reason := range strings.SplitSeq(arrow[2], ", ") {
			drawn[arrow[1]+" "+reason] = true
		}
	}
	return drawn
}
