//go:build slow || deployment

package admin_test

import (
	"fmt"
	"net/http"
	"slices"
	"testing"

	"github.com/semel/semel/admin"
	"github.com/semel/semel/internal/testing/parkedcases"
)

func TestConsoleFindsAndSettlesEachReason(t *testing.T) {
	type books struct{ orders, charges, refunds, delivered int }
	type remedy struct {
		reason string
		action admin.Action
		want   books
	}
	remedies := []remedy{
		{"failed", admin.Redrive, books{orders: 1}},
		{"panic", admin.Redrive, books{orders: 1}},
		{"permanent", admin.Discard, books{}},
		{"crashed", admin.Redrive, books{orders: 1, charges: 1}},
		{"no_key", admin.Discard, books{}},
		{"invalid_key", admin.Discard, books{}},
		{"no_ordering_key", admin.Redrive, books{orders: 1}},
		{"undecodable", admin.Discard, books{}},
		{"bad_expiry", admin.Redrive, books{orders: 1}},
		{"bad_message", admin.Redrive, books{orders: 1}},
		{"no_handler", admin.Redrive, books{orders: 1}},
		{"conflict", admin.Discard, books{orders: 1}},
		{"snoozed", admin.Redrive, books{orders: 1}},
		{"interrupted", admin.Redrive, books{orders: 1, charges: 1}},
		{"abandoning", admin.Redrive, books{charges: 1, refunds: 1}},
		{"too_old", admin.Discard, books{orders: 1}},
		{"unclassified", admin.Redrive, books{orders: 1, charges: 1}},
		{"unclassified", admin.Abandon, books{}},
		{"tx_ended", admin.Discard, books{orders: 1}},
		{"dead_hook", admin.Redrive, books{orders: 1}},
		{"effect_unknown", admin.ResolveDone, books{orders: 1, charges: 1}},
		{"effect_partial", admin.ResolveDone, books{orders: 1, charges: 1}},
		{"effect_paused", admin.Redrive, books{orders: 1, charges: 1}},
		{"look_alike", admin.Approve, books{orders: 1, charges: 1}},
		{"look_alike", admin.Reject, books{}},
		{"paused", admin.Redrive, books{orders: 1, charges: 1}},
		{"limited", admin.Redrive, books{orders: 1, charges: 1}},
		{"misread", admin.Redrive, books{orders: 1, charges: 1}},
		{"unreached_call", admin.Redrive, books{orders: 1, charges: 1}},
		{"shared_call", admin.Discard, books{charges: 1}},
		{"undo_failed", admin.ResolveAbsent, books{charges: 1, refunds: 1}},
		{"no_stream", admin.Retry, books{orders: 1, delivered: 1}},
		{"too_large", admin.Drop, books{orders: 1}},
		{"refused", admin.Retry, books{orders: 1, delivered: 1}},
		{"no_answer", admin.Retry, books{orders: 1, delivered: 1}},
		{"no_listener", admin.Drop, books{orders: 1}},
	}
	t.Parallel()
	for _, reason := range admin.Reasons() {
		if parkedcases.NeedsNoRemedy(reason) {
			continue
		}
		if !slices.ContainsFunc(remedies, func(r remedy) bool { return r.reason == reason }) {
			t.Errorf("the reason %s has no case here", reason)
		}
	}
	for _, r := range remedies {
		t.Run(fmt.Sprint(r.reason, "/", r.action), func(t *testing.T) {
			t.Parallel()
			lab := parkedcases.New(t)
			c := lab.Park(r.reason)
			s := openSite(t, lab.Env, admin.ConsoleConfig{Authorize: asAda})

			page := s.get("").want(http.StatusOK, admin.Remedy(r.reason)).follow("href", "reason="+r.reason).follow("class", "details")
			if r.action.Kind() == admin.KindEffect {
				page = page.follow("href", "key?key="+c.Key+"&")
			}
			var typed []string
			if r.action == admin.ResolveDone {
				typed = []string{"output", `"found-at-the-provider"`}
			}
			page.follow("data-action", string(r.action)).confirm(typed...).want(http.StatusOK, "1 "+string(r.action.Kind()))

			if c.Mend(); r.action == admin.Reject { // The handler gives up on the error.
				c.AwaitParked("dead", "permanent")
				s.get("key?key="+c.Key).follow("data-action", "discard").confirm().want(http.StatusOK, "1 task discarded")
			}
			c.AwaitSettled()
			got := books{orders: c.Orders(), charges: c.Charges(), refunds: c.Refunds()}
			if c.State == "stuck" {
				got.delivered = c.Delivered()
			}
			if got != r.want {
				t.Errorf("the books hold %+v, want %+v", got, r.want)
			}
			if typed != nil && lab.Count(`SELECT count(*) FROM orders WHERE charge = 'found-at-the-provider'`) != 1 {
				t.Error("the handler did not get the output that was typed")
			}
			if r.want.delivered > 0 {
				s.get("key?key="+c.Key).follow("class", "child").want(http.StatusOK, "sent out."+r.reason)
			}
			if links := s.get("").all("a", "href", "reason="+r.reason); len(links) > 0 {
				t.Error("the overview still lists the reason")
			}
			if lab.Count(`SELECT count(*) FROM semel.admin_audit WHERE actor = 'ada' AND action = $1`, r.action) != 1 {
				t.Error("the action is not in the audit, once")
			}
		})
	}
}
