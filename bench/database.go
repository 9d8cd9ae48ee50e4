package main

import (
	"context"
	"errors"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/bench/internal/job"
)

// keysTable is Semel's inbox.
const keysTable = "semel.task_keys"

// A database is a throwaway one, with the benchmark's own connection to it.
type database struct {
	*pgx.Conn
	workerURL string
	drop      func()
}

func (r *rig) newDatabase(ctx context.Context) (*database, error) {
	url, drop, err := r.servers.Postgres.NewDatabase(ctx)
	if err != nil {
		return nil, err
	}
	conn, err := pgx.Connect(ctx, url)
	if err != nil {
		drop()
		return nil, err
	}
	return &database{Conn: conn, workerURL: url, drop: func() {
		_ = conn.Close(ctx) // dropping ends the session in any case
		drop()
	}}, nil
}

// freshTables makes the business tables, so that they are the same for all.
func (db *database) freshTables(ctx context.Context) error {
	if _, err := db.Exec(ctx, "DROP TABLE IF EXISTS orders, stock;"+job.CreateOrders+";"+job.CreateStock); err != nil {
		return err
	}
	var skus []string
	for i := range job.SKUs {
		skus = append(skus, sku(i))
	}
	_, err := db.Exec(ctx, `INSERT INTO stock (sku) SELECT unnest($1::text[])`, skus)
	return err
}

// wal is the server's position in its write-ahead log, in bytes.
func (db *database) wal(ctx context.Context) (position int64, err error) {
	err = db.QueryRow(ctx, `SELECT (pg_current_wal_insert_lsn() - '0/0')::bigint`).Scan(&position)
	return position, err
}

// tableStats is a table's size, and its counters since it was made.
type tableStats struct {
	Name                   string
	TableBytes, IndexBytes int64
	Rows                   int64
	SeqScans, SeqRows      int64
}

// tables describes the contender's own tables. It waits for the worker's sessions to end,
// which is when they report the last of their counters.
func (db *database) tables(ctx context.Context) ([]tableStats, error) {
	for start := time.Now(); ; time.Sleep(poll / 10) {
		var alone bool
		err := db.QueryRow(ctx, `SELECT count(*) = 1 FROM pg_stat_activity
			WHERE datname = current_database() AND backend_type = 'client backend'`).Scan(&alone)
		if err != nil {
			return nil, err
		}
		if alone {
			break
		}
		if time.Since(start) > patience {
			return nil, errors.New("the worker's sessions outlive it")
		}
	}
	rows, err := db.Query(ctx, `
		SELECT schemaname || '.' || relname, pg_table_size(relid), pg_indexes_size(relid), n_live_tup, seq_scan, seq_tup_read
		FROM pg_stat_user_tables WHERE relname NOT IN ('orders', 'stock', 'model') ORDER BY 1`)
	if err != nil {
		return nil, err
	}
	return pgx.CollectRows(rows, pgx.RowToStructByPos[tableStats])
}
