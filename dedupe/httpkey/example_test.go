package httpkey_test

import (
	"context"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/semel/semel"
	"github.com/semel/semel/dedupe/httpkey"
)

func ExampleMiddleware_Wrap() {
	pool, err := pgxpool.New(context.Background(), os.Getenv("DATABASE_URL"))
	if err != nil {
		log.Fatal(err)
	}
	keys, err := httpkey.New(httpkey.Config{
		Pool: pool,
		Name: "shop",
		// The gateway in front has authenticated the caller, and set this header.
		Scope: func(r *http.Request) (string, error) { return r.Header.Get("X-Tenant"), nil },
	})
	if err != nil {
		log.Fatal(err)
	}
	http.Handle("POST /orders", keys.Wrap(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		tx, err := httpkey.Tx(r.Context())
		if err == nil {
			_, err = tx.Exec(r.Context(), `INSERT INTO orders (sku) VALUES ($1)`, r.FormValue("sku"))
		}
		if err != nil {
			http.Error(w, "try again", http.StatusInternalServerError)
			return
		}
		w.WriteHeader(http.StatusCreated) // The client sees it after the commit.
	})))
	log.Fatal(http.ListenAndServe("127.0.0.1:8080", nil))
}

func ExampleTransport() {
	provider := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/drop" {
			panic(http.ErrAbortHandler)
		}
		w.Header().Set("Retry-After", "30")
		w.WriteHeader(http.StatusServiceUnavailable)
	}))
	defer provider.Close()

	client := &http.Client{Transport: &httpkey.Transport{}}
	// This provider promises that it has done nothing when it answers 503.
	statuses := httpkey.Statuses{402: semel.ClassPermanent, 503: semel.ClassDefinite}
	charge := func(path string) error {
		resp, err := client.Post(provider.URL+path, "application/json", strings.NewReader(`{"cents":100}`))
		if err != nil {
			return err
		}
		defer resp.Body.Close()
		return statuses.Check(resp)
	}
	for _, path := range []string{"/busy", "/drop"} {
		switch class, wait := semel.Classify(charge(path)); class {
		case semel.ClassDefinite:
			fmt.Println(path, "did nothing; retry in", wait)
		case semel.ClassUnknown:
			fmt.Println(path, "may have charged")
		}
	}
	// Output:
	// /busy did nothing; retry in 30s
	// /drop may have charged
}

func ExampleChild() {
	stock := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		fmt.Println(r.Header.Get(semel.HeaderKey)[:8], "from", r.Header.Get(semel.HeaderParent))
	}))
	defer stock.Close()

	client := &http.Client{Transport: &httpkey.Transport{Propagate: true}}
	ctx := semel.WithKey(context.Background(), "order-1") // A handler's context has its key already.
	for _, sku := range []string{"tea", "cup", "tea"} {
		req, err := http.NewRequestWithContext(httpkey.Child(ctx, "reserve-"+sku), http.MethodPost, stock.URL, nil)
		if err != nil {
			log.Fatal(err)
		}
		resp, err := client.Do(req)
		if err != nil {
			log.Fatal(err)
		}
		_ = resp.Body.Close()
	}
	// Output:
	// e8f0449a from order-1
	// caa6a6a0 from order-1
	// e8f0449a from order-1
}
