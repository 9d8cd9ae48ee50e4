package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"

	"github.com/semel/semel"
	"github.com/semel/semel/dedupe/httpkey"
	"github.com/semel/semel/effect"
)

// Charge is what is asked of the provider.
type Charge struct {
	Customer string `json:"customer"`
	Cents    int64  `json:"cents"`
}

// Payment is a charge that the provider has made.
type Payment struct {
	ID string `json:"id"`
}

type chargeRequest struct {
	Reference string `json:"reference"`
	Charge
}

// provider is the client of a payment service that does not deduplicate.
type provider struct {
	charges string // the URL
	client  *http.Client
}

func newProvider(base string) (*provider, error) {
	u, err := url.Parse(base)
	if err != nil || u.Host == "" || u.Scheme != "http" && u.Scheme != "https" {
		return nil, errors.New("PROVIDER_URL must look like https://host/path")
	}
	// The transport never resends, and marks an error as definite only if the
	// request cannot have arrived.
	return &provider{charges: u.JoinPath("charges").String(), client: &http.Client{Transport: &httpkey.Transport{}}}, nil
}

// charge is the effect's Call. An error with no mark is an unknown outcome.
func (p *provider) charge(ctx context.Context, reference string, charge Charge) (paid Payment, err error) {
	body, err := json.Marshal(chargeRequest{reference, charge})
	if err != nil {
		return paid, semel.Permanent(err)
	}
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, p.charges, bytes.NewReader(body))
	if err != nil {
		return paid, semel.Permanent(err)
	}
	req.Header.Set("Content-Type", "application/json")
	resp, err := p.client.Do(req)
	if err != nil {
		return paid, err
	}
	defer resp.Body.Close()
	// Only with these does the provider promise that it did nothing.
	statuses := httpkey.Statuses{402: semel.ClassPermanent, 429: semel.ClassDefinite, 503: semel.ClassDefinite}
	if err := statuses.Check(resp); err != nil {
		return paid, err
	}
	if err := read(resp, http.StatusCreated, &paid); err != nil {
		return paid, err
	}
	return paid, paid.check()
}

// lookUp is the effect's Lookup. Only a well-formed empty list means absent: to
// take a failure for that would charge twice.
func (p *provider) lookUp(ctx context.Context, reference string, _ Charge) (Payment, effect.Status, error) {
	found, err := p.list(ctx, reference)
	switch {
	case err != nil:
		return Payment{}, effect.Unknown, err
	case found == nil:
		return Payment{}, effect.Unknown, errors.New("the provider's answer is no list")
	case len(found) == 0:
		return Payment{}, effect.Absent, nil
	}
	return found[0], effect.Done, found[0].check()
}

func (p *provider) list(ctx context.Context, reference string) (found []Payment, err error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, p.charges, nil)
	if err != nil {
		return nil, err
	}
	req.URL.RawQuery = url.Values{"reference": {reference}}.Encode()
	resp, err := p.client.Do(req)
	if err != nil {
		return nil, err
	}
	defer resp.Body.Close()
	err = read(resp, http.StatusOK, &found)
	return found, err
}

func read[T any](resp *http.Response, status int, into *T) error {
	if resp.StatusCode != status {
		return fmt.Errorf("the provider answered %d", resp.StatusCode)
	}
	body, err := io.ReadAll(io.LimitReader(resp.Body, 1<<20))
	if err != nil {
		return err
	}
	return json.Unmarshal(body, into)
}

func (p Payment) check() error {
	if p.ID == "" {
		return errors.New("the provider's answer has no charge id")
	}
	return nil
}
