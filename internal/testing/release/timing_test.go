//go:build deployment

package release_test

import (
	"flag"
	"testing"

	"github.com/semel/semel/migrations"
)

var finishedKeys = flag.Int("keys", 5_000_000, "how many finished keys BenchmarkMigration migrates")

// BenchmarkMigration times the migration of the last release's schema, with many copies
// of a finished key that the release's worker wrote. They are loaded just before, so
// the operating system has as much of the table in memory as fits.
func BenchmarkMigration(b *testing.B) {
	if b.N > 1 {
		b.Fatal("each round loads the keys anew: give -benchtime 1x, and -count for more rounds")
	}
	last := releases[len(releases)-1]
	r := record{newSite(b, last, last.build(b)), "model"}
	r.worker("main")
	r.submit("memo call:charge")
	r.awaitStored(finished)
	r.stopWorker("main")
	exec := func(sql string, args ...any) {
		_, err := r.Pool.Exec(b.Context(), sql, args...) // It takes longer than a test may wait.
		must(b, err)
	}
	// Building the index afterwards is quicker. Random inserts would have left it about 70% full.
	exec(`CREATE TABLE model AS TABLE semel.keys; ANALYZE model; ALTER TABLE semel.keys DROP CONSTRAINT keys_pkey`)
	exec(`INSERT INTO semel.keys (id, last_seen, finished_at, attempts, consumer, scope, key, hop, root, parent, outcome, fingerprint, result)
		SELECT fresh.id, at, at, attempts, consumer, scope, fresh.id, hop, root, parent, outcome, fingerprint, result
		FROM (SELECT gen_random_uuid() AS id, now() - interval '1 day' * ($1 - n) / $1 AS at FROM generate_series(2, $1::int) n) fresh, model`,
		*finishedKeys)
	exec(`ALTER TABLE semel.keys ADD PRIMARY KEY (id) WITH (fillfactor = 70)`)
	exec(`VACUUM ANALYZE semel.keys`)
	exec(`CHECKPOINT`)
	keys, bytes := r.Count(`SELECT count(*) FROM semel.keys`), r.Count(`SELECT pg_total_relation_size('semel.keys')`)

	b.ResetTimer()
	must(b, migrations.Up(b.Context(), r.Pool, ""))
	b.StopTimer()

	if version := r.Count(`SELECT max(version) FROM semel.migrations`); version <= last.format {
		b.Fatalf("there was nothing to migrate: the schema has version %d", version)
	}
	b.ReportMetric(b.Elapsed().Seconds(), "seconds")
	b.ReportMetric(float64(keys), "keys")
	b.ReportMetric(float64(bytes)/1e6, "MB")
}
