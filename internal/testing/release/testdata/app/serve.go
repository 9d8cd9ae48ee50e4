package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/semel/semel"
	"github.com/semel/semel/dedupe"
	"github.com/semel/semel/dedupe/httpkey"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/outbox"
)

// A door is a use of Semel that needs no worker. It is served on /door/NAME/ARGUMENT,
// with the request's Idempotency-Key in its context.
type door func(ctx context.Context, argument string) (string, error)

func serve(ctx context.Context, pool *pgxpool.Pool) error {
	served, err1 := dedupe.New(dedupe.Config{Pool: pool, Name: "inbox"})
	// It shares a worker's name, and so purges in that worker's place.
	shared, err2 := dedupe.New(dedupe.Config{Pool: pool, Name: "away", Retention: time.Hour})
	box, err3 := outbox.New(outbox.Config{Name: "producer"})
	ledger, err4 := effect.NewLedger(effect.Config{Pool: pool, Name: "ledger"})
	middleware, err5 := httpkey.New(httpkey.Config{Pool: pool, Name: "service", Scope: func(*http.Request) (string, error) { return "", nil }})
	if err := errors.Join(err1, err2, err3, err4, err5); err != nil {
		return err
	}
	doors := map[string]door{
		"dedupe":      dedupeIn(served),
		"dedupe-away": dedupeIn(shared),
		"claim": func(ctx context.Context, _ string) (string, error) {
			return "claimed", pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error {
				fresh, err := served.Claim(ctx, tx, dedupe.FingerprintOf("claim", nil))
				if !fresh {
					return err
				}
				return write(ctx, tx, "row "+key(ctx))
			})
		},
		"enqueue": func(ctx context.Context, subject string) (string, error) {
			return "enqueued", pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error {
				if err := write(ctx, tx, "row "+key(ctx)); err != nil {
					return err
				}
				return box.Enqueue(ctx, tx, subject, key(ctx), key(ctx))
			})
		},
		"ledger": func(ctx context.Context, what string) (string, error) {
			return plain.Do(ledger.Context(ctx), what, call{what, key(ctx)})
		},
	}
	if err := extendDoors(doors, pool); err != nil {
		return err
	}

	mux := http.NewServeMux()
	mux.HandleFunc("/door/{name}/{argument...}", func(w http.ResponseWriter, r *http.Request) {
		result, err := doors[r.PathValue("name")](semel.WithKey(r.Context(), r.Header.Get(semel.HeaderKey)), r.PathValue("argument"))
		answer(w, result, err)
	})
	// It has the provider's paths, so that it is asked just as the proxy is.
	mux.Handle("/middleware/{what}/{key}", middleware.Wrap(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		result, err := handleRequest(r.Context(), r.PathValue("what"))
		answer(w, result, err)
	})))
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return err
	}
	fmt.Printf("Listening on http://%s, with no worker\n", listener.Addr())
	context.AfterFunc(ctx, func() { _ = listener.Close() })
	if err := http.Serve(listener, mux); ctx.Err() == nil {
		return err
	}
	return nil
}

func dedupeIn(inbox *dedupe.Inbox) door {
	return func(ctx context.Context, content string) (string, error) {
		return dedupe.Do(ctx, inbox, dedupe.FingerprintOf("dedupe", []byte(content)), func(ctx context.Context, tx pgx.Tx) (string, error) {
			return "result of " + key(ctx), write(ctx, tx, "row "+key(ctx))
		})
	}
}

func handleRequest(ctx context.Context, what string) (string, error) {
	result, err := plain.Do(ctx, what, call{what, key(ctx)})
	if err != nil {
		return "", err
	}
	tx, err := httpkey.Tx(ctx)
	if err != nil {
		return "", err
	}
	return result, write(ctx, tx, "row "+key(ctx))
}

func answer(w http.ResponseWriter, result string, err error) {
	if err != nil {
		http.Error(w, err.Error(), http.StatusInternalServerError)
		return
	}
	_, _ = fmt.Fprint(w, result)
}
