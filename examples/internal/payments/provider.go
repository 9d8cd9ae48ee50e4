// Package payments is the client of the payment provider that the examples call,
// and a stand-in for it. The provider does not deduplicate, does not always
// answer, and cannot take a payment back.
package payments

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/url"
	"os"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/semel/semel"
	"github.com/semel/semel/dedupe/httpkey"
	"github.com/semel/semel/effect"
)

// Kind is a kind of payment, and its path at the provider.
type Kind string

// The kinds of payment.
const (
	Charges Kind = "charges"
	Refunds Kind = "refunds"
)

// Request is what is asked of the provider.
type Request struct {
	Customer string `json:"customer"`
	Cents    int64  `json:"cents"`
}

// Payment is one that the provider has made.
type Payment struct {
	ID string `json:"id"`
}

type referencedRequest struct {
	Reference string `json:"reference"`
	Request
}

// Provider is the client for one kind of payment.
type Provider struct {
	url     string
	client  *http.Client
	standIn *http.Server // nil with a real provider
}

// Open returns the client of the provider at PROVIDER_URL. If that is not set it
// starts the stand-in, which needs [Kind.Tables] in the pool's database.
func Open(kind Kind, pool *pgxpool.Pool) (p *Provider, err error) {
	// The transport never resends, and marks an error as definite only if the
	// request cannot have arrived.
	p = &Provider{client: &http.Client{Transport: &httpkey.Transport{Base: keepingConnections()}}}
	base := os.Getenv("PROVIDER_URL")
	if base == "" {
		p.standIn, err = serveStandIn(kind, pool)
		if err != nil {
			return nil, err
		}
		base = "http://" + p.standIn.Addr
		slog.Info("PROVIDER_URL is not set, so a flaky stand-in takes the "+string(kind), "table", kind.table())
	}
	u, err := url.Parse(base)
	if err != nil || u.Host == "" || u.Scheme != "http" && u.Scheme != "https" {
		return nil, errors.New("PROVIDER_URL must look like https://host/path")
	}
	p.url = u.JoinPath(string(kind)).String()
	return p, nil
}

// keepingConnections is the default transport with room for a worker's calls. That keeps
// only two idle connections to a host, so most calls would open a new one.
func keepingConnections() *http.Transport {
	transport := http.DefaultTransport.(*http.Transport).Clone()
	transport.MaxIdleConnsPerHost = transport.MaxIdleConns
	return transport
}

// Close stops the stand-in, if there is one.
func (p *Provider) Close() {
	if p.standIn != nil {
		_ = p.standIn.Close()
	}
}

// Pay is an effect's Call. An error with no mark is an unknown outcome.
func (p *Provider) Pay(ctx context.Context, reference string, request Request) (paid Payment, err error) {
	body, err := json.Marshal(referencedRequest{reference, request})
	if err != nil {
		return paid, semel.Permanent(err)
	}
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, p.url, bytes.NewReader(body))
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

// LookUp is an effect's Lookup. Only a well-formed empty list means absent: to
// take a failure for that would pay twice.
func (p *Provider) LookUp(ctx context.Context, reference string, _ Request) (Payment, effect.Status, error) {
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

func (p *Provider) list(ctx context.Context, reference string) (found []Payment, err error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, p.url, nil)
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
		return errors.New("the provider's answer has no id")
	}
	return nil
}
