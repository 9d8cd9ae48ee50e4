package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"net/url"
	"time"

	"github.com/semel/semel"
	"github.com/semel/semel/effect"
)

const callTimeout, settle = time.Second, time.Second

// service is a path of the provider. Each has its own log.
type service string

// The provider deduplicates mails. Calls to the other services can be looked up.
const (
	charges service = "/charges"
	refunds service = "/refunds"
	mails   service = "/mails"
)

// snoozeVisits is where a task asks whether it may go on. A visit changes nothing
// at the provider, which only notes it.
const snoozeVisits service = "/visits/snooze"

// request is what a call asks for. A refund has its charge's id in Cents.
type request struct {
	N     int   `json:"n"`
	Cents int64 `json:"cents"`
}

// call is a request on the wire.
type call struct {
	request
	Reference string
	Deadline  time.Time
}

type providerClient struct {
	url    string
	client *http.Client
}

func newProviderClient(url string) providerClient {
	return providerClient{url, &http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: 32}}}
}

// payment is an effect that the provider does not deduplicate, and that is undone by a refund.
func (c providerClient) payment(name string, to, refundTo service) effect.Effect[request, int64] {
	return effect.Effect[request, int64]{
		Name: name, Call: c.post(to), Timeout: callTimeout, Settle: settle,
		Lookup: func(ctx context.Context, reference string, _ request) (int64, effect.Status, error) {
			return c.lookUp(ctx, to, reference)
		},
		Undo: func(ctx context.Context, reference string, in request, id int64) error {
			_, err := c.post(refundTo)(ctx, reference, request{in.N, id})
			return err
		},
		UndoLookup: func(ctx context.Context, reference string, _ request, _ int64) (effect.Status, error) {
			_, status, err := c.lookUp(ctx, refundTo, reference)
			return status, err
		},
	}
}

func (c providerClient) post(to service) func(context.Context, string, request) (int64, error) {
	return func(ctx context.Context, reference string, in request) (int64, error) {
		deadline, _ := ctx.Deadline()
		body, err := json.Marshal(call{in, reference, deadline})
		if err != nil {
			return 0, err
		}
		return c.do(ctx, http.MethodPost, string(to), body)
	}
}

// visit returns how many visits there have been for n, with this one.
func (c providerClient) visit(ctx context.Context, to service, n int) (int64, error) {
	visits, err := c.post(to)(ctx, "", request{N: n})
	return visits, semel.Definite(err)
}

func (c providerClient) lookUp(ctx context.Context, in service, reference string) (int64, effect.Status, error) {
	id, err := c.do(ctx, http.MethodGet, string(in)+"?reference="+url.QueryEscape(reference), nil)
	if id == 0 {
		return 0, effect.Absent, err
	}
	return id, effect.Done, err
}

func (c providerClient) do(ctx context.Context, method, path string, body []byte) (id int64, err error) {
	req, err := http.NewRequestWithContext(ctx, method, c.url+path, bytes.NewReader(body))
	if err != nil {
		return 0, err
	}
	resp, err := c.client.Do(req)
	if err != nil {
		return 0, err
	}
	defer resp.Body.Close()
	if resp.StatusCode == http.StatusServiceUnavailable {
		return 0, semel.Definite(errors.New("the provider refused the call"))
	}
	err = json.NewDecoder(resp.Body).Decode(&id)
	return id, err
}
