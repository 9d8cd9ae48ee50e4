package main

import (
	"context"
	"slices"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/internal/testing/meddle"
	"github.com/semel/semel/tasks"
)

// claimTrace is what one claim left behind, and what its senders were told.
type claimTrace struct {
	// Outcomes is from its handler's rows, and Endings from the hook's.
	Outcomes, Endings []string
	// Seen is the children's results as the parent got them.
	Seen []int64
	// Reviewers and Nonces are the children's own rows, by name.
	Reviewers []string
	Nonces    []int64

	asked             int
	charged, refunded []entry
	told              meddle.Told
}

func (c claimant) judge(ctx context.Context, plays int, log providerLog, v *verdict) error {
	rows, _ := c.pool.Query(ctx, `SELECT outcomes, endings, seen, names, nonces FROM generate_series(0, $1::int - 1) n
		LEFT JOIN (SELECT n, array_agg(outcome) AS outcomes, max(reviews) AS seen FROM claims GROUP BY n) c USING (n)
		LEFT JOIN (SELECT n, array_agg(outcome) AS endings FROM endings GROUP BY n) e USING (n)
		LEFT JOIN (SELECT n, array_agg(name ORDER BY name) AS names, array_agg(nonce ORDER BY name) AS nonces FROM reviews GROUP BY n) r USING (n)
		ORDER BY n`, plays)
	traces, err := pgx.CollectRows(rows, pgx.RowToStructByPos[claimTrace])
	if err != nil {
		return err
	}
	receipts, err := meddle.Receipts(ctx, c.pool)
	if err != nil {
		return err
	}
	if err := c.read(ctx, eventsStream, askedSubject, func(m message) { traces[m.N].asked++ }); err != nil {
		return err
	}
	outcomes := map[meddle.Outcome]int{}
	var children, endings int
	for n, got := range traces {
		got.told, got.charged, got.refunded = receipts[claimKey(n)], log[advances][n], log[advanceRefunds][n]
		plan := meddle.NthPlan(n)
		v.judgeClaim(n, plan, got)
		outcomes[plan.Promised(got.told)]++
		children, endings = children+len(got.Reviewers), endings+len(got.Endings)
	}
	v.saw("Children that were awaited", children)
	v.saw("Waits that a signal ended", outcomes[meddle.Approved]+outcomes[meddle.Denied])
	v.saw("Waits that timed out", outcomes[meddle.Expired])
	v.saw("Tasks that were cancelled", outcomes[meddle.Cancelled])
	v.saw("Calls that a cancel undid", log.total(advanceRefunds))
	v.saw("Endings that the hook recorded", endings)
	return nil
}

// judgeClaim requires that a claim ended as its receipts promised.
func (v *verdict) judgeClaim(n int, plan meddle.Plan, c claimTrace) {
	promised := plan.Promised(c.told)
	cancelled := promised == meddle.Cancelled
	outcomes, ending := []string{string(promised)}, "done"
	if cancelled {
		outcomes, ending = nil, "cancelled"
	}
	childRanTwice := len(slices.Compact(slices.Clone(c.Reviewers))) < len(c.Reviewers)
	whole := c.asked == 1 && len(c.charged) == 1 && slices.Equal(c.Reviewers, reviewers)
	switch {
	case len(c.Outcomes) > 1 || childRanTwice:
		v.violated(g1, "claim", n, "its outcomes are %q, and its reviews %q", c.Outcomes, c.Reviewers)
	case c.asked > 1:
		v.violated(g3, "claim", n, "it asked %d times", c.asked)
	case len(c.charged) > 1:
		v.violated(g4, "claim", n, "it paid %d advances", len(c.charged))
	case !slices.Equal(c.Outcomes, outcomes):
		v.violated(g6, "claim", n, "its outcomes are %q, and the receipts %+v promised %s", c.Outcomes, c.told, promised)
	case !slices.Equal(c.Endings, []string{ending}):
		v.violated("OnEnd", "claim", n, "the hook recorded %q, not %s", c.Endings, ending)
	case !cancelled && !whole:
		v.violated(g6, "claim", n, "it ended with %d questions, %d advances and the reviews %q", c.asked, len(c.charged), c.Reviewers)
	case c.told.Cancel == tasks.Stored && c.asked+len(c.Reviewers)+len(c.charged) > 0:
		v.violated(g6, "claim", n, "it ran after its cancel was stored")
	case !cancelled && !slices.Equal(c.Seen, c.Nonces):
		v.violated(g6, "claim", n, "it got results that its children did not commit")
	default:
		v.judgeRefunds("claim", n, cancelled, c.charged, c.refunded)
	}
	if err := plan.Check(c.told); err != nil {
		v.violated(g6, "claim", n, "%v", err)
	}
}
