//go:build slow || deployment

package examples_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/pace"
	"github.com/semel/semel/internal/testing/meddle"
	"github.com/semel/semel/tasks"
)

func TestRefundsEndAsTheirReceiptsPromisedThroughKills(t *testing.T) {
	t.Parallel()
	p := newProvider(t)
	f := newRefunds(t, p.url, "-approval-timeout", "3s")
	f.Exec(meddle.Table)

	// Every pair of moments is tried on a large refund and on a small one.
	plans := map[string]meddle.Plan{}
	for n := range 2 * meddle.Pairs {
		fault := []fault{healthy, refused, healthy, dropAfter, healthy}[n%5]
		plans[fmt.Sprintf("%s/%d/%s", fault, n, []string{"large", "small"}[n/meddle.Pairs])] = meddle.NthPlan(n)
	}
	ctx, cancel := context.WithTimeout(t.Context(), 3*time.Minute)
	defer cancel()
	var playing errgroup.Group
	for refund, plan := range plans {
		playing.Go(func() error {
			pace.Sleep(ctx, rand.N(4*time.Second))
			return plan.Play(ctx, f.Pool, refund, func(ctx context.Context) error {
				return consumer.Submit(ctx, f.JS, refundSubject, refund, []byte(refundJSON(refund)))
			})
		})
	}
	for range 8 {
		pace.Sleep(ctx, 500*time.Millisecond+rand.N(time.Second))
		f.kill(1)
		f.start(1)
	}
	must(t, playing.Wait())
	for refund := range plans {
		f.send(refundSubject, refund, refundJSON(refund))
	}
	f.awaitRefunds(len(plans))
	f.drain()

	receipts, err := meddle.Receipts(ctx, f.Pool)
	must(t, err)
	payments, _ := p.charged()
	checks := f.column(`SELECT refund_id FROM checks`)
	asked, closed := f.refundEvents("events.refunds.approval_needed"), f.refundEvents("events.refunds.closed")
	var rows []string
	tally := map[string]int{}
	for refund, plan := range plans {
		told := receipts[refund]
		if err := plan.Check(told); err != nil {
			t.Errorf("%s: %v", refund, err)
		}
		outcome, least, most := promisedRefund(plan, told, strings.HasSuffix(refund, "/large"))
		rows = append(rows, refund+" "+outcome)
		tally[outcome]++
		got := refundTraces{occurrences(checks, refund), occurrences(asked, refund), occurrences(payments, refund), occurrences(closed, refund)}
		if !least.atMost(got) || !got.atMost(most) {
			t.Errorf("%s, told %+v, is %s and left %+v; want from %+v to %+v", refund, told, outcome, got, least, most)
		}
	}
	requireSame(t, "rows", f.column(`SELECT refund_id || ' ' || outcome FROM refunds`), rows)
	requireSame(t, "checks made twice", f.column(`SELECT refund_id FROM checks GROUP BY refund_id, name HAVING count(*) > 1`), nil)
	requireSame(t, "parked tasks", f.column(`SELECT key || ': ' || state || ', ' || error FROM semel.pending`), nil)
	if t.Log(tally); len(tally) != 4 {
		t.Errorf("the outcomes are %v, and should be of four kinds", tally)
	}
}

func TestARefundThatIsCancelledInMidPaymentSaysThatItStands(t *testing.T) {
	t.Parallel()
	p := newProvider(t)
	f := newRefunds(t, p.url)
	const refund = string(hanging) + "/1"
	f.send(refundSubject, refund, refundJSON(refund))
	f.await("a call in flight", func() bool { return p.count(hanging) > 0 })
	client, err := tasks.New(tasks.Config{Pool: f.Pool})
	must(t, err)
	_, err = client.Cancel(t.Context(), nil, refund, "the customer withdrew")
	must(t, err)
	f.awaitRefunds(1)
	copies := f.copies
	f.drain()

	payments, _ := p.charged()
	requireSame(t, "payments", payments, []string{refund})
	requireSame(t, "rows", f.column(`SELECT outcome FROM refunds`), []string{"cancelled"})
	requireSame(t, "events", f.refundEvents("events.refunds.closed"), nil)
	log := copies[0].Output() + copies[1].Output()
	for _, want := range []string{"the provider has no undo", "no Undo, and they stand"} {
		if !strings.Contains(log, want) {
			t.Errorf("the log does not say %q:\n%s", want, log)
		}
	}
}
