package demo

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"time"

	"github.com/semel/semel/consumer"
	"github.com/semel/semel/dedupe/httpkey"
	"github.com/semel/semel/effect"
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

func invoiceID(i int) string { return fmt.Sprintf("invoice-%d", i+1) }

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
		done: func(_ context.Context, s side) (int, error) { return len(d.provider.charged(s)), nil },
		count: func(context.Context) ([]result, error) {
			r := result{what: "charges at the provider"}
			for s := range r.tallies {
				r.tallies[s] = newTally(d.provider.charged(side(s)), d.Charges, invoiceID)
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
	body, err := json.Marshal(c)
	if err != nil {
		return none, err
	}
	resp, err := s.ask(ctx, http.MethodPost, reference, body)
	if err != nil {
		return none, err
	}
	defer resp.Body.Close()
	return none, httpkey.Check(resp)
}

func (s *shift) lookUp(ctx context.Context, reference string, _ charge) (none struct{}, _ effect.Status, _ error) {
	resp, err := s.ask(ctx, http.MethodGet, reference, nil)
	if err != nil {
		return none, effect.Unknown, err
	}
	defer resp.Body.Close()
	var found bool
	if err := json.NewDecoder(resp.Body).Decode(&found); err != nil {
		return none, effect.Unknown, err
	}
	if found {
		return none, effect.Done, nil
	}
	return none, effect.Absent, nil
}

// ask uses Semel's transport on both sides, so that no double is net/http's doing.
func (s *shift) ask(ctx context.Context, method, reference string, body []byte) (*http.Response, error) {
	req, err := http.NewRequestWithContext(ctx, method, s.ProviderURL+"/"+s.Side.String()+"?reference="+reference, bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	return (&http.Client{Transport: &httpkey.Transport{}}).Do(req)
}
