package main

import (
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
)

func TestTheWaitForPostgresHasABoundThatTheURLCanRaise(t *testing.T) {
	t.Parallel()
	for url, want := range map[string]time.Duration{
		"postgres://127.0.0.1/db?sslmode=disable&connect_timeout=0":                20 * time.Second,
		"postgres://127.0.0.1:1,127.0.0.1:2/db?sslmode=disable&connect_timeout=60": 3 * time.Minute,
	} {
		config, err := pgxpool.ParseConfig(url)
		devMust(t, err)
		if got := answerWait(config); got != want {
			t.Errorf("%s: got %s, want %s", url, got, want)
		}
	}
}
