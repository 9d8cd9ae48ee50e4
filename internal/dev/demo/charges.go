package demo

import (
	"context"
	"encoding/json"
	"fmt"
	"time"

	"github.com/semel/semel/consumer"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/internal/dev/demo/provider"
)

const (
	charges       = "charges"
	chargeSubject = "tasks.invoices.charge"
	// refundSubject is for the console's exhibits: its effect has no lookup.
	refundSubject = "tasks.invoices.refund"

	callTimeout = 2 * time.Second
	settle      = time.Second
)

type charge struct {
	Invoice int `json:"invoice"` // from 1
	Cents   int `json:"cents"`
}

const invoiceFormat = "invoice-%d"

func invoiceID(i int) string { return fmt.Sprintf(invoiceFormat, i+1) }

func (d *demo) chargesAct() act {
	return act{
		name:  charges,
		title: "Act 2: a payment provider that does not always answer",
		story: fmt.Sprintf("Each of %d invoices should be charged once. The provider drops the connection\n"+
			"%d times after charging and %d times before, and workers get SIGKILL again.",
			d.Charges, d.Charges/dropAfterEvery, (d.Charges+1)/dropBeforeEvery),
		sides: [2]string{"retry on any error", "Semel"},
		tasks: d.Charges, kills: 4,
		send: func(ctx context.Context) error {
			for i := range d.Charges {
				if err := consumer.Submit(ctx, d.js, chargeSubject, invoiceID(i), charge{Invoice: i + 1, Cents: 1900}); err != nil {
					return err
				}
			}
			return nil
		},
		done: func(_ context.Context, s side) (int, error) { return len(d.served(s, charges)), nil },
		count: func(context.Context) ([]result, error) {
			r := result{what: "charges at the provider"}
			for s := range r.tallies {
				r.tallies[s] = newTally(d.served(side(s), charges), d.Charges, invoiceID)
			}
			return []result{r}, nil
		},
	}
}

func (s *shift) chargePlainly(ctx context.Context, payload []byte) error {
	var c charge
	if err := json.Unmarshal(payload, &c); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	_, err := s.post(ctx, "", c)
	return err
}

func (s *shift) chargeWithSemel(ctx context.Context) error {
	effects := map[string]effect.Effect[charge, struct{}]{
		chargeSubject: {
			Name: "charge", Call: s.post, Lookup: s.lookUp, Timeout: callTimeout, Settle: settle,
			LookAlike: &effect.LookAlike[charge]{
				Exact: func(c charge) []string { return []string{invoiceID(c.Invoice - 1)} }, Window: 24 * time.Hour,
			},
		},
		refundSubject: {Name: "refund", Call: s.post, Timeout: callTimeout, Settle: settle},
	}
	w, err := s.newWorker(effects[chargeSubject], effects[refundSubject])
	if err != nil {
		return err
	}
	for subject, pay := range effects {
		consumer.HandleLong(w, subject, func(ctx context.Context, task *consumer.LongTask[charge]) (struct{}, error) {
			return pay.Do(ctx, invoiceID(task.Data.Invoice-1), task.Data)
		})
	}
	return w.Run(ctx)
}

func (s *shift) post(ctx context.Context, reference string, c charge) (none struct{}, err error) {
	_, err = s.Provider.Pay(ctx, charges, reference, provider.Order{Customer: invoiceID(c.Invoice - 1), Cents: int64(c.Cents)})
	return none, err
}

func (s *shift) lookUp(ctx context.Context, reference string, _ charge) (none struct{}, status effect.Status, err error) {
	_, status, err = s.Provider.LookUp(ctx, charges, reference)
	return none, status, err
}
