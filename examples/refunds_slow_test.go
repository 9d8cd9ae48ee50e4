//go:build slow || deployment

package examples_test

import (
	"context"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/dev/demo/provider"
	"github.com/semel/semel/internal/kit/pace"
	"github.com/semel/semel/internal/testing/meddle"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/tasks"
)

const refundSubject = "tasks.refunds.request"

func newRefunds(t *testing.T, providerURL string, args ...string) *fleet {
	f := newFleet(t, testenv.New(t), "refunds", append([]string{"-lease", "1s"}, args...)...)
	f.options.Env = append(f.options.Env, "PROVIDER_URL="+providerURL)
	f.start(2)
	f.awaitReady("refunds")
	return f
}

// A refund is named as its customer, which also sets its amount.
func refundJSON(refund string) string {
	return fmt.Sprintf(`{"refund_id":%q,"customer":%[1]q,"cents":%d}`, refund, centsOf(refund))
}

func (f *fleet) awaitRefunds(n int) {
	f.t.Helper()
	f.await("the refunds to end", func() bool { return f.Count(`SELECT count(*) FROM refunds`) >= n })
	f.awaitIdle("refunds")
}

// refundEvents returns the refund of each event on a subject.
func (f *fleet) refundEvents(subject string) (refunds []string) {
	f.t.Helper()
	for _, msg := range f.Messages("EVENTS") {
		var event map[string]string
		must(f.t, json.Unmarshal(msg.Data, &event))
		if msg.Subject == subject {
			refunds = append(refunds, event["refund_id"])
		}
	}
	return refunds
}

func occurrences(list []string, s string) (n int) {
	for _, item := range list {
		if item == s {
			n++
		}
	}
	return n
}

// refundTraces counts what a refund has left outside its own row.
type refundTraces struct{ checks, asked, payments, closed int }

func (a refundTraces) atMost(b refundTraces) bool {
	return a.checks <= b.checks && a.asked <= b.asked && a.payments <= b.payments && a.closed <= b.closed
}

func promisedRefund(plan meddle.Plan, told meddle.Told, large bool) (outcome string, least, most refundTraces) {
	outcome, whole := "paid", refundTraces{checks: 3, payments: 1, closed: 1}
	if large {
		whole.asked = 1
		if decided := plan.Promised(meddle.Told{Signal: told.Signal}); decided != meddle.Approved {
			outcome, whole.payments = string(decided), 0
		}
	}
	switch told.Cancel {
	case tasks.Stored:
		return "cancelled", refundTraces{}, refundTraces{}
	case tasks.Delivered: // It may have got anywhere short of its commit.
		whole.closed = 0
		return "cancelled", refundTraces{}, whole
	default:
		return outcome, whole, whole
	}
}

func TestRefundsEndAsTheirReceiptsPromisedThroughKills(t *testing.T) {
	t.Parallel()
	p := newProvider(t)
	f := newRefunds(t, p.URL(), "-approval-timeout", "3s")
	f.Exec(meddle.Table)

	// Every pair of moments is tried on a large refund and on a small one.
	plans := map[string]meddle.Plan{}
	for n := range 2 * meddle.Pairs {
		fault := []provider.Mishap{healthy, provider.Refused, healthy, provider.DropAfter, healthy}[n%5]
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
	payments, _ := paidAt(p, "refunds")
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
	requireSame(t, "parked tasks", f.column(`SELECT key || ': ' || state || ', ' || error FROM semel.task_pending`), nil)
	if t.Log(tally); len(tally) != 4 {
		t.Errorf("the outcomes are %v, and should be of four kinds", tally)
	}
}

func TestARefundThatIsCancelledInMidPaymentSaysThatItStands(t *testing.T) {
	t.Parallel()
	p := newProvider(t)
	f := newRefunds(t, p.URL())
	const refund = string(provider.Hanging) + "/1"
	f.send(refundSubject, refund, refundJSON(refund))
	f.await("a call in flight", func() bool { return p.Stats().Calls[provider.Hanging] > 0 })
	client, err := tasks.New(tasks.Config{Pool: f.Pool})
	must(t, err)
	_, err = client.Cancel(t.Context(), nil, refund, "the customer withdrew")
	must(t, err)
	f.awaitRefunds(1)
	copies := f.copies
	f.drain()

	payments, _ := paidAt(p, "refunds")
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

func TestRefundsWithTheBuiltInProviderAndBadInput(t *testing.T) {
	t.Parallel()
	f := newRefunds(t, "")
	f.send(refundSubject, "limit", `{"refund_id":"limit","customer":"c1","cents":50000}`)
	f.send(refundSubject, "over", `{"refund_id":"over","customer":"c1","cents":50001}`)
	bad := map[string]string{
		"not-json": `{`, "no-id": `{"customer":"c1","cents":1}`, "nul": `{"refund_id":"a\u0000","customer":"c1","cents":1}`,
		"negative": `{"refund_id":"negative","customer":"c1","cents":-1}`, "text": `{"refund_id":"text","customer":"c1","cents":"1"}`,
	}
	for key, payload := range bad {
		f.send(refundSubject, key, payload)
	}
	f.await("the bad refunds to be dead", func() bool {
		return f.Count(`SELECT count(*) FROM semel.task_pending WHERE state = 'dead'`) == len(bad)
	})
	for key := range bad {
		f.send("tasks.refunds.signal", "cancel-"+key, fmt.Sprintf(`{"key":%q,"cancel":"it is malformed"}`, key))
	}
	f.await("the question", func() bool { return slices.Contains(f.refundEvents("events.refunds.approval_needed"), "over") })
	f.send("tasks.refunds.signal", "approval-1", `{"key":"over","signal":"approval","payload":{"approved":true}}`)
	f.awaitRefunds(4)
	f.await("the cancels", func() bool { return f.Count(`SELECT count(*) FROM semel.task_pending`) == 0 })
	f.drain()

	requireSame(t, "rows", f.column(`SELECT refund_id || ' ' || outcome FROM refunds`),
		[]string{"limit paid", "over paid", "negative cancelled", "text cancelled"})
	requireSame(t, "payments", f.column(`SELECT cents::text FROM provider_refunds`), []string{"50000", "50001"})
	requireSame(t, "questions", f.refundEvents("events.refunds.approval_needed"), []string{"over"})
}
