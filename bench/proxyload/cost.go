package main

import (
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/semel/semel/dedupe/httpkey"
	"github.com/semel/semel/migrations"
)

const costCalls = 100

func upstream() http.Handler {
	huge := make([]byte, 1_000_000)
	_, _ = rand.Read(huge) // It never fails.
	text := []byte("[")
	for i := 0; len(text) < 200_000; i++ {
		text = fmt.Appendf(text, `{"id":"%s","cents":%d,"status":"paid"},`, rand.Text(), i)
	}
	bodies := map[string][]byte{"/small": []byte("{}"), "/json": append(text, "{}]"...), "/binary": huge[:200_000], "/huge": huge}
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		_, _ = w.Write(bodies[r.URL.Path])
	})
}

func (r *rig) measureCost(ctx context.Context, p proxy) error {
	pool, err := pgxpool.New(ctx, r.database)
	if err != nil {
		return err
	}
	defer pool.Close()
	const schema = "middleware" // The proxy may be of another release.
	if err := migrations.Up(ctx, pool, schema); err != nil {
		return err
	}
	keys, err := httpkey.New(httpkey.Config{Pool: pool, Schema: schema, Name: "bench", Scope: func(*http.Request) (string, error) { return "", nil }})
	if err != nil {
		return err
	}
	middleware := httptest.NewServer(keys.Wrap(upstream()))
	defer middleware.Close()

	fmt.Println("\n| Response | Bare | Middleware | Proxy |\n|---|---:|---:|---:|")
	for _, path := range []string{"/small", "/json", "/binary"} {
		row := "| " + path[1:]
		for _, url := range []string{r.upstream.URL, middleware.URL, "http://" + p.address} {
			took, wal, err := costOf(ctx, pool, url+path)
			if err != nil {
				return err
			}
			row += fmt.Sprintf(" | %.1f ms, %.1f KB of WAL", took.Seconds()*1000, wal/1000)
		}
		fmt.Println(row, "|")
	}
	return nil
}

// costOf returns the median time and the mean WAL of calls that follow one another.
func costOf(ctx context.Context, pool *pgxpool.Pool, url string) (took time.Duration, wal float64, err error) {
	var start string
	if err := pool.QueryRow(ctx, `SELECT pg_current_wal_insert_lsn()::text`).Scan(&start); err != nil {
		return 0, 0, err
	}
	times := make([]time.Duration, costCalls)
	for i := range times {
		if times[i], err = call(ctx, url); err != nil {
			return 0, 0, err
		}
	}
	err = pool.QueryRow(ctx, `SELECT (pg_current_wal_insert_lsn() - $1::pg_lsn)::float8`, start).Scan(&wal)
	return median(times), wal / costCalls, err
}
