package main

import (
	"context"
)

// A grown database has a large inbox, written straight to Semel's table.
//
// The keys for purging are numbered, and number n was last seen n seconds after
// 1970 began. The oldest that is left so tells how many are gone, with no counting.
type grown struct {
	*database
	consumer string
	expired  int          // how many keys wait for the purge at the start of a run
	added    int          // how many such keys there have been
	seeded   []tableStats // as the loading left them
}

// mostExpired is more keys than a run purges.
const mostExpired = 600_000

// addKeys copies a key that the worker wrote, once for each n from $1 to $2.
func addKeys(lastSeen string) string {
	return `INSERT INTO semel.task_keys (id, last_seen, finished_at, consumer, scope, key, hop, root, parent, outcome, fingerprint, result)
		SELECT id, at, at, consumer, scope, id, hop, CASE WHEN root = '' THEN '' ELSE id::text END, parent, outcome, fingerprint, result
		FROM (SELECT gen_random_uuid() AS id, ` + lastSeen + ` AS at FROM generate_series($1::int, $2::int) n) fresh, model`
}

func (r *rig) grow(ctx context.Context, db *database, c *contender, keys int) (*grown, error) {
	g := &grown{database: db, expired: min(max(1, keys/10), mostExpired)}
	// The warm-up makes the schema and a key to copy.
	if _, err := r.try(ctx, c, db, func(*trial) (result, error) { return result{}, nil }); err != nil {
		return nil, err
	}
	_, err := db.Exec(ctx, `
		CREATE TEMPORARY TABLE model AS SELECT consumer, scope, hop, root, parent, outcome, fingerprint, result FROM semel.task_keys LIMIT 1;
		ANALYZE model;
		ALTER TABLE semel.task_keys DROP CONSTRAINT keys_pkey`)
	if err != nil {
		return nil, err
	}
	if err := db.QueryRow(ctx, `SELECT consumer FROM model`).Scan(&g.consumer); err != nil {
		return nil, err
	}
	if _, err := db.Exec(ctx, addKeys(`now() - interval '1 day' * ($2 - n) / $2`), 1, keys); err != nil {
		return nil, err
	}
	// Building the index afterwards is quicker. Random inserts would have left it about 70% full.
	for _, statement := range []string{
		`ALTER TABLE semel.task_keys ADD PRIMARY KEY (id) WITH (fillfactor = 70)`,
		`VACUUM ANALYZE semel.task_keys`,
		`CHECKPOINT`,
		`SELECT pg_stat_force_next_flush()`,
	} {
		if _, err := db.Exec(ctx, statement); err != nil {
			return nil, err
		}
	}
	g.seeded, err = db.tables(ctx)
	return g, err
}

// addExpired replaces the keys that have been purged.
func (g *grown) addExpired(ctx context.Context) error {
	purged, err := g.purged(ctx)
	if err != nil {
		return err
	}
	from := g.added
	g.added = purged + g.expired
	_, err = g.Exec(ctx, addKeys(`to_timestamp(n)`), from, g.added-1)
	return err
}

func (g *grown) purged(ctx context.Context) (n int, err error) {
	err = g.QueryRow(ctx, `SELECT least(extract(epoch FROM min(last_seen)), $2::int)::int FROM semel.task_keys WHERE consumer = $1`,
		g.consumer, g.added).Scan(&n)
	return n, err
}

// run times a backlog, and counts the keys that were purged meanwhile.
func (g *grown) run(ctx context.Context, r *rig, c *contender, l load) (res result, purged int, err error) {
	res, err = r.try(ctx, c, g.database, func(t *trial) (result, error) {
		if err := t.preload(ctx, l); err != nil {
			return result{}, err
		}
		before, err := g.purged(ctx)
		if err != nil {
			return result{}, err
		}
		res, err := t.release(ctx, l)
		if err != nil {
			return res, err
		}
		after, err := g.purged(ctx)
		purged = after - before
		return res, err
	})
	return res, purged, err
}
