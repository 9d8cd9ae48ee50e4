package provider

import (
	"bytes"
	"context"
	"encoding/json"
	"net/http"
	"net/url"

	"github.com/semel/semel"
	"github.com/semel/semel/dedupe/httpkey"
	"github.com/semel/semel/effect"
)

// Client is the URL of a provider. It expects neither garbled answers nor broken
// lookups, which are for trying the examples' own client.
type Client string

// web never sends a call again, so that no double is net/http's doing.
var web = &http.Client{Transport: &httpkey.Transport{Base: &http.Transport{MaxIdleConnsPerHost: 32}}}

// Pay makes a call. Its error has the class that an effect needs.
func (c Client) Pay(ctx context.Context, service, reference string, order Order) (Receipt, error) {
	deadline, _ := ctx.Deadline()
	body, err := json.Marshal(Request{order, reference, deadline})
	if err != nil {
		return Receipt{}, err
	}
	return ask[Receipt](ctx, http.MethodPost, string(c)+"/"+service, body)
}

// LookUp finds the first payment with a reference.
func (c Client) LookUp(ctx context.Context, service, reference string) (Receipt, effect.Status, error) {
	found, err := ask[[]Receipt](ctx, http.MethodGet, string(c)+"/"+service+"?reference="+url.QueryEscape(reference), nil)
	switch {
	case err != nil:
		return Receipt{}, effect.Unknown, err
	case len(found) == 0:
		return Receipt{}, effect.Absent, nil
	}
	return found[0], effect.Done, nil
}

func ask[Answer any](ctx context.Context, method, address string, body []byte) (answer Answer, err error) {
	req, err := http.NewRequestWithContext(ctx, method, address, bytes.NewReader(body))
	if err != nil {
		return answer, err
	}
	resp, err := web.Do(req)
	if err != nil {
		return answer, err
	}
	defer resp.Body.Close()
	classes := httpkey.Statuses{statuses[Declined]: semel.ClassPermanent, statuses[Throttled]: semel.ClassDefinite, statuses[Refused]: semel.ClassDefinite}
	if err := classes.Check(resp); err != nil {
		return answer, err
	}
	err = json.NewDecoder(resp.Body).Decode(&answer)
	return answer, err
}
