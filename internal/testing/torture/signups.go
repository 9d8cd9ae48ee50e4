package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"net"
	"net/http"
	"os"
	"strconv"
	"sync"

	"github.com/semel/semel"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/dedupe/httpkey"
)

// A signup is an HTTP request to the key middleware. It is sent to two workers at
// once, and then its key is reused for another body.
var signups = &scenario{
	name: "signups", perShare: 2,
	tables:    `CREATE TABLE signups (n integer NOT NULL, nonce bigint NOT NULL)`,
	newPlayer: func(r *rig) player { return &signupClient{rig: r, client: r.clientOf(signupDoor)} },
}

// door names one of a worker's Unix sockets. A port would have to be found again after
// each restart, and another program might have taken it meanwhile.
type door string

const signupDoor, gatewayDoor, proxyDoor door = "http", "mcp", "api"

func (d door) path(s workerSettings) string { return s.Log + "." + string(d) }

func (d door) open(s workerSettings) (net.Listener, error) {
	if err := os.Remove(d.path(s)); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	return net.Listen("unix", d.path(s))
}

// clientOf sends each request to any of the workers, as a load balancer would.
func (r *rig) clientOf(d door) *http.Client {
	return &http.Client{Transport: &http.Transport{DisableKeepAlives: true, DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "unix", d.path(r.workers[rand.IntN(len(r.workers))].settings))
	}}}
}

func serveSignups(ctx context.Context, s workerSettings, cfg consumer.Config) error {
	keys, err := httpkey.New(httpkey.Config{
		Pool: cfg.Pool, Name: "signups", Lease: lease, Logger: cfg.Logger,
		Scope: func(*http.Request) (string, error) { return "visitors", nil },
	})
	if err != nil {
		return err
	}
	return signupDoor.serve(ctx, s, keys.Wrap(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		nonce, err := signUp(r)
		if err != nil {
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
			return
		}
		_, _ = fmt.Fprint(w, nonce)
	})))
}

func (d door) serve(ctx context.Context, s workerSettings, handler http.Handler) error {
	listener, err := d.open(s)
	if err != nil {
		return err
	}
	server := &http.Server{ReadHeaderTimeout: patience, Handler: handler}
	defer context.AfterFunc(ctx, func() { _ = server.Close() })() // Its clients try again elsewhere.
	if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return nil
}

func signUp(r *http.Request) (nonce int64, err error) {
	var t task
	if err := json.NewDecoder(r.Body).Decode(&t); err != nil {
		return 0, err
	}
	tx, err := httpkey.Tx(r.Context())
	if err != nil {
		return 0, err
	}
	nonce = rand.Int64()
	_, err = tx.Exec(r.Context(), `INSERT INTO signups VALUES ($1, $2)`, t.N, nonce)
	return nonce, err
}

// converse makes a request twice at once, and then another under the same key. A try
// returns an error if it has got no final answer.
func converse(ctx context.Context, n int, try func(context.Context, task) (answer, error)) (told exchange, err error) {
	request := func(t task, into *answer) error {
		return insist(ctx, func(ctx context.Context) (err error) {
			*into, err = try(ctx, t)
			return err
		})
	}
	var twin sync.WaitGroup
	var twinErr error
	twin.Go(func() { twinErr = request(task{N: n}, &told.again) })
	err = request(task{N: n}, &told.first)
	twin.Wait()
	if err := errors.Join(err, twinErr); err != nil {
		return told, err
	}
	err = request(task{N: n, Twist: stumbles}, &told.reused)
	return told, err
}

type signupClient struct {
	*rig
	client *http.Client
	told   notebook[exchange]
}

func (c *signupClient) play(ctx context.Context, n int) error {
	told, err := converse(ctx, n, c.post)
	c.told.write(n, told)
	return err
}

func (c *signupClient) post(ctx context.Context, t task) (got answer, err error) {
	body, err := json.Marshal(t)
	if err != nil {
		return got, err
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, "http://localhost/signups", bytes.NewReader(body))
	if err != nil {
		return got, err
	}
	request.Header.Set("Content-Type", "application/json")
	request.Header.Set(semel.HeaderKey, "signup-"+strconv.Itoa(t.N))
	response, err := c.client.Do(request)
	if err != nil {
		return got, err
	}
	defer response.Body.Close()
	switch response.StatusCode {
	case http.StatusOK:
		err = json.NewDecoder(response.Body).Decode(&got.value)
	case http.StatusUnprocessableEntity:
		got.err = semel.ErrConflict
	default:
		err = errors.New(response.Status)
	}
	return got, err
}

func (c *signupClient) judge(ctx context.Context, plays int, _ providerLog, v *verdict) error {
	rows, err := rowsByNumber(ctx, c.rig, `SELECT n, nonce FROM signups`, nonceRow.number)
	if err != nil {
		return err
	}
	for n := range plays {
		if v.committedOnce("signup", n, len(rows[n])) {
			v.judgeExchange("signup", n, rows[n][0].Nonce, c.told.pages[n])
		}
	}
	v.saw("HTTP requests that were sent twice, and whose key was then reused", len(rows))
	return nil
}
