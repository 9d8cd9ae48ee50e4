package payments

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"net"
	"net/http"
	"os"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
)

// Tables creates the stand-in's table, unless PROVIDER_URL is set. Payments are
// kept in Postgres, so that every copy of the program sees the same ones, also
// after a crash.
func (k Kind) Tables() string {
	if os.Getenv("PROVIDER_URL") != "" {
		return ""
	}
	return fmt.Sprintf(`CREATE TABLE IF NOT EXISTS %s (id text NOT NULL DEFAULT '%.2s_' || gen_random_uuid(),
		reference text NOT NULL, customer text NOT NULL, cents bigint NOT NULL);`, k.table(), k)
}

func (k Kind) table() string { return "provider_" + string(k) }

// standIn is a payment service. It does not deduplicate, and four in ten of its
// calls go wrong.
type standIn struct {
	pool  *pgxpool.Pool
	table string
}

// serveStandIn starts the stand-in on loopback.
func serveStandIn(kind Kind, pool *pgxpool.Pool) (*http.Server, error) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	s := standIn{pool, kind.table()}
	mux := http.NewServeMux()
	mux.HandleFunc("POST /"+string(kind), s.pay)
	mux.HandleFunc("GET /"+string(kind), s.find)
	server := &http.Server{Addr: listener.Addr().String(), Handler: mux, ReadHeaderTimeout: 10 * time.Second}
	go func() { _ = server.Serve(listener) }()
	return server, nil
}

func (s standIn) pay(w http.ResponseWriter, r *http.Request) {
	var request referencedRequest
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
	err := s.pool.QueryRow(r.Context(), `INSERT INTO `+s.table+` (reference, customer, cents) VALUES ($1, $2, $3) RETURNING id`,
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

func (s standIn) find(w http.ResponseWriter, r *http.Request) {
	rows, _ := s.pool.Query(r.Context(), `SELECT id FROM `+s.table+` WHERE reference = $1`, r.URL.Query().Get("reference"))
	found, err := pgx.CollectRows(rows, pgx.RowToStructByPos[Payment])
	if err != nil {
		http.Error(w, "something went wrong", http.StatusInternalServerError)
		return
	}
	_ = json.NewEncoder(w).Encode(found)
}
