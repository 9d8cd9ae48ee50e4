package meddle

import (
	"context"
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/semel/semel/tasks"
)

// Told is the receipts of one task's signal and cancel. That of an act which was
// not planned is empty.
type Told struct{ Signal, Cancel tasks.Status }

// Receipts returns what was told, by key.
func Receipts(ctx context.Context, pool *pgxpool.Pool) (map[string]Told, error) {
	all := map[string]Told{}
	var key string
	var told Told
	rows, _ := pool.Query(ctx, `SELECT key, coalesce(max(receipt) FILTER (WHERE verb = 'signal'), ''),
		coalesce(max(receipt) FILTER (WHERE verb = 'cancel'), '') FROM told GROUP BY key`)
	_, err := pgx.ForEachRow(rows, []any{&key, &told.Signal, &told.Cancel}, func() error {
		all[key] = told
		return nil
	})
	return all, err
}

// Outcome is how a task ends.
type Outcome string

// The outcomes.
const (
	Approved  Outcome = "approved"
	Denied    Outcome = "denied"
	Expired   Outcome = "expired"
	Cancelled Outcome = "cancelled"
)

func counts(s tasks.Status) bool { return s == tasks.Stored || s == tasks.Delivered }

// Promised is the only outcome that agrees with the receipts.
func (p Plan) Promised(told Told) Outcome {
	switch {
	case counts(told.Cancel):
		return Cancelled
	case !counts(told.Signal):
		return Expired
	case p.Verdict.Approved:
		return Approved
	}
	return Denied
}

// Check fails for a receipt that cannot be true at the moment when it was given.
func (p Plan) Check(told Told) error {
	if slices.Contains(possibleAt(p.Signal), told.Signal) && slices.Contains(possibleAt(p.Cancel), told.Cancel) {
		return nil
	}
	return fmt.Errorf("a signal %s was told %q, and a cancel %s was told %q", p.Signal, told.Signal, p.Cancel, told.Cancel)
}

func possibleAt(m Moment) []tasks.Status {
	switch m {
	case Never:
		return []tasks.Status{""}
	case BeforeTask:
		return []tasks.Status{tasks.Stored}
	case AtStart:
		return []tasks.Status{tasks.Stored, tasks.Delivered, tasks.Late}
	case AfterEnd:
		return []tasks.Status{tasks.Late}
	default:
		return []tasks.Status{tasks.Delivered, tasks.Late}
	}
}
