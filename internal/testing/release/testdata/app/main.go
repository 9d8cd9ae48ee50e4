// App is a user's program, which the upgrade test compiles against each release and
// against this checkout. It may use only the public API. What format 1 lacks is in
// format2.go.
//
//	app up            calls migrations.Up
//	app worker NAME   runs the tasks on tasks.NAME.>
//	app serve         offers over HTTP what needs no worker
package main

import (
	"context"
	"errors"
	"flag"
	"log"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/semel/semel/migrations"
)

var (
	mended = flag.Bool("mended", false, "pass the steps that fail or hang")
	lease  = flag.Duration("lease", 5*time.Second, "the worker's lease")
)

func main() {
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	if err := run(ctx); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context) error {
	pool, err := pgxpool.New(ctx, os.Getenv("DATABASE_URL"))
	if err != nil {
		return err
	}
	defer pool.Close()
	switch flag.Arg(0) {
	case "up":
		return migrations.Up(ctx, pool, "")
	case "worker":
		return work(ctx, pool, flag.Arg(1))
	case "serve":
		return serve(ctx, pool)
	}
	return errors.New("name one of up, worker and serve")
}

// write commits a fact with tx. The table has no unique key, so a repeat shows.
func write(ctx context.Context, tx pgx.Tx, fact string) error {
	_, err := tx.Exec(ctx, `INSERT INTO facts (fact) VALUES ($1)`, fact)
	return err
}
