package main

import (
	"encoding/json"
	"math/rand/v2"
	"net"
	"net/http"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
)

// The built-in provider keeps its charges in Postgres, so that every copy of
// the program sees the same ones, also after a crash.
const flakyTables = `CREATE TABLE IF NOT EXISTS provider_charges (
	id text NOT NULL DEFAULT 'ch_' || gen_random_uuid(), reference text NOT NULL, customer text NOT NULL, cents bigint NOT NULL)`

// flaky stands in for a payment service. It does not deduplicate, and four in
// ten of its calls go wrong.
type flaky struct{ pool *pgxpool.Pool }

// serveFlaky starts the stand-in on loopback.
func serveFlaky(pool *pgxpool.Pool) (url string, stop func(), err error) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return "", nil, err
	}
	mux := http.NewServeMux()
	mux.HandleFunc("POST /charges", flaky{pool}.charge)
	mux.HandleFunc("GET /charges", flaky{pool}.find)
	server := &http.Server{Handler: mux, ReadHeaderTimeout: 10 * time.Second}
	go func() { _ = server.Serve(listener) }()
	return "http://" + listener.Addr().String(), func() { _ = server.Close() }, nil
}

func (f flaky) charge(w http.ResponseWriter, r *http.Request) {
	var request chargeRequest
	if err := json.NewDecoder(r.Body).Decode(&request); err != nil || request.Cents < 1 {
		http.Error(w, "declined", http.StatusPaymentRequired)
		return
	}
	luck := rand.IntN(10)
	switch luck {
	case 0:
		http.Error(w, "nothing was done", http.StatusServiceUnavailable)
		return
	case 1:
		panic(http.ErrAbortHandler) // Drops the connection.
	}
	var made Payment
	err := f.pool.QueryRow(r.Context(), `INSERT INTO provider_charges (reference, customer, cents) VALUES ($1, $2, $3) RETURNING id`,
		request.Reference, request.Customer, request.Cents).Scan(&made.ID)
	switch {
	case luck == 2:
		panic(http.ErrAbortHandler)
	case luck == 3 || err != nil:
		http.Error(w, "something went wrong", http.StatusInternalServerError)
	default:
		w.WriteHeader(http.StatusCreated)
		_ = json.NewEncoder(w).Encode(made)
	}
}

func (f flaky) find(w http.ResponseWriter, r *http.Request) {
	rows, _ := f.pool.Query(r.Context(), `SELECT id FROM provider_charges WHERE reference = $1`, r.URL.Query().Get("reference"))
	found, err := pgx.CollectRows(rows, pgx.RowToStructByPos[Payment])
	if err != nil {
		http.Error(w, "something went wrong", http.StatusInternalServerError)
		return
	}
	_ = json.NewEncoder(w).Encode(found)
}
