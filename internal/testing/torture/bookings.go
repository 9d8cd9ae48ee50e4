package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"strconv"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/semel/semel"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/dev/demo/provider"
	"github.com/semel/semel/internal/request/proxy"
)

// A booking is a request to the provider through the proxies in the workers. It is sent under
// one key with two tokens, at once and then again. If a proxy dies in mid-call, it stays held.
var bookings = &scenario{
	name: "bookings", perShare: 1,
	newPlayer: func(r *rig) player { return &bookingClient{rig: r, client: r.clientOf(proxyDoor)} },
}

const bookingService service = "bookings"

var errOtherCaller = errors.New("the key is another caller's")

func serveProxy(ctx context.Context, s workerSettings, cfg consumer.Config) error {
	upstream, err := proxy.ParseUpstream(s.Provider)
	if err != nil {
		return err
	}
	p, err := proxy.New(proxy.Config{Pool: cfg.Pool, Upstream: upstream, Timeout: 3 * callTimeout, Lease: lease, Logger: cfg.Logger})
	if err != nil {
		return err
	}
	defer p.Close()
	return proxyDoor.serve(ctx, s, p)
}

// byToken has the answers to a booking's old token, and to its renewed one.
type byToken [2][]answer

type bookingClient struct {
	*rig
	watched notebook[*watchedRequest]
	client  *http.Client
	told    notebook[byToken]
}

func (c *bookingClient) play(ctx context.Context, n int) error {
	var told byToken
	watched := &watchedRequest{key: "booking-" + strconv.Itoa(n), began: time.Now()}
	c.watched.write(n, watched)
	for range 2 {
		var round errgroup.Group
		for token := range told {
			round.Go(func() error {
				return insist(ctx, func(ctx context.Context) error {
					got, err := watched.try(ctx, c.rig, func() (answer, error) { return c.post(ctx, watched.key, n, token) })
					if err == nil {
						told[token] = append(told[token], got)
					}
					return err
				})
			})
		}
		if err := round.Wait(); err != nil {
			return err
		}
	}
	c.told.write(n, told)
	return nil
}

func (c *bookingClient) post(ctx context.Context, key string, n, token int) (got answer, err error) {
	body, err := json.Marshal(provider.Request{Order: request{N: n}.order()})
	if err != nil {
		return got, err
	}
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, "http://localhost/"+string(bookingService), bytes.NewReader(body))
	if err != nil {
		return got, err
	}
	req.Header.Set(semel.HeaderKey, key)
	req.Header.Set("Authorization", "Bearer "+strconv.Itoa(token))
	req.Header.Set("X-Request-Id", semel.NewKey())
	response, err := c.client.Do(req)
	if err != nil {
		return got, err
	}
	defer response.Body.Close()
	switch response.StatusCode {
	case http.StatusCreated:
		var receipt provider.Receipt
		err = json.NewDecoder(response.Body).Decode(&receipt)
		return answer{value: receipt.ID}, err
	case http.StatusUnprocessableEntity:
		return answer{err: errOtherCaller}, nil
	case http.StatusBadGateway:
		if response.Header.Get("Retry-After") != "" {
			return answer{err: errHeldForNow}, nil
		}
		return answer{err: errHeld}, nil
	}
	return got, errors.New(response.Status)
}

func (c *bookingClient) judge(ctx context.Context, plays int, log providerLog, v *verdict) error {
	held := 0
	for n := range plays {
		made, told := log[bookingService][n], c.told.pages[n]
		answered, isHeld := map[int]bool{}, false
		for token, answers := range told {
			for _, got := range answers {
				isHeld = isHeld || errors.Is(got.err, errHeld)
				if got.err != nil {
					continue
				}
				if answered[token] = true; len(made) == 0 || got.value != made[0].id {
					v.violated(g5, "booking", n, "its caller was told %v, which is not the first receipt", got)
				}
			}
		}
		switch {
		case len(made) > 1:
			v.violated(g10, "booking", n, "it was made %d times", len(made))
		case len(answered) > 1:
			v.violated(g10, "booking", n, "both tokens were given its receipt")
		case isHeld:
			held++
			if err := c.watched.pages[n].judge(ctx, c.rig, v); err != nil {
				return err
			}
		case len(answered) == 0:
			v.violated(g2, "booking", n, "neither token was given a receipt: %v", told)
		}
	}
	v.saw("Requests through the proxy that were sent with two tokens", plays-held)
	v.excused("Requests through the proxy that are held, since a fault hid their outcome", held)
	return nil
}
