package main

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/internal/testing/meddle"
	"github.com/semel/semel/tasks"
)

// claimTrace is what one claim left behind, and what its senders were told.
type claimTrace struct {
	Outcomes []string
	// Seen is the children's results as the parent got them.
	Seen []int64
	// Reviewers and Nonces are the children's own rows, by name.
	Reviewers []string
	Nonces    []int64

	asked int
	told  meddle.Told
}

func (r *rig) gatherClaims(ctx context.Context, claims int) ([]claimTrace, error) {
	rows, _ := r.pool.Query(ctx, `SELECT outcomes, seen, names, nonces FROM generate_series(0, $1::int - 1) n
		LEFT JOIN (SELECT n, array_agg(outcome) AS outcomes, max(reviews) AS seen FROM claims GROUP BY n) c USING (n)
		LEFT JOIN (SELECT n, array_agg(name ORDER BY name) AS names, array_agg(nonce ORDER BY name) AS nonces FROM reviews GROUP BY n) r USING (n)
		ORDER BY n`, claims)
	traces, err := pgx.CollectRows(rows, pgx.RowToStructByPos[claimTrace])
	if err != nil {
		return nil, err
	}
	receipts, err := meddle.Receipts(ctx, r.pool)
	if err != nil {
		return nil, err
	}
	for n := range traces {
		traces[n].told = receipts[claimKey(n)]
	}
	questions, err := r.read(ctx, eventsStream, askedSubject, nil)
	for _, m := range questions {
		traces[m.N].asked++
	}
	return traces, err
}

// judgeClaims requires that each claim ended as its receipts promised.
func (v *verdict) judgeClaims(traces []claimTrace) {
	v.claims = map[meddle.Outcome]int{}
	for n, got := range traces {
		plan := meddle.NthPlan(n)
		v.claims[plan.Promised(got.told)]++
		if err := got.check(plan); err != nil {
			v.violations = append(v.violations, fmt.Sprintf("claim %d: %v", n, err))
		}
	}
}

func (c claimTrace) check(plan meddle.Plan) error {
	promised := plan.Promised(c.told)
	repeated := c.asked > 1 || len(slices.Compact(slices.Clone(c.Reviewers))) < len(c.Reviewers)
	whole := c.asked == 1 && slices.Equal(c.Reviewers, reviewers)
	switch {
	case !slices.Equal(c.Outcomes, []string{string(promised)}):
		return fmt.Errorf("its outcomes are %q, and the receipts %+v promised %s", c.Outcomes, c.told, promised)
	case repeated, promised != meddle.Cancelled && !whole:
		return fmt.Errorf("it asked %d times, and has the reviews %q", c.asked, c.Reviewers)
	case c.told.Cancel == tasks.Stored && c.asked+len(c.Reviewers) > 0:
		return errors.New("it ran after its cancel was stored")
	case promised != meddle.Cancelled && !slices.Equal(c.Seen, c.Nonces):
		return errors.New("it got results that its children did not commit")
	}
	return plan.Check(c.told)
}
