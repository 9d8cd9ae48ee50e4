package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
	"github.com/semel/semel/internal/task"
	"github.com/semel/semel/internal/upkeep"
	"github.com/semel/semel/migrations"
	"github.com/semel/semel/outbox"
)

// bystanderWait bounds how long a message waits beside a pile of stuck ones.
const bystanderWait = time.Second

// purging shows what a full outbox costs the purge.
func (b *bench) purging(ctx context.Context, _ []*contender) error {
	delayed := cmp.Or(2*b.orders, 200_000)
	rows := [][]string{{"Delayed messages", "A round of purging"}}
	for _, n := range []int{0, delayed} {
		err := b.withOutbox(ctx, func(o *pile) error {
			took, err := o.timePurge(ctx, n)
			rows = append(rows, []string{whole(n), took.Round(time.Millisecond).String()})
			return err
		})
		if err != nil {
			return err
		}
	}
	b.report.section("Purging beside delayed messages", "The median of five rounds, which each delete "+whole(upkeep.PurgeBatch)+" memos.")
	b.report.table(rows)
	return nil
}

// stuck shows what a full outbox costs the messages that could go.
func (b *bench) stuck(ctx context.Context, _ []*contender) error {
	stuck := cmp.Or(b.orders, 100_000)
	rows := [][]string{{"Stuck", "Longest wait of another message", "WAL", "Target"}}
	for _, kind := range []struct{ label, subject, orderingKey string }{
		{"on one subject with no stream", `'nowhere'`, `NULL`},
		{"behind one ordering key", `'nowhere'`, `'line'`},
		{"each on its own subject with no stream", `'nowhere.' || n`, `NULL`},
	} {
		err := b.withOutbox(ctx, func(o *pile) error {
			if err := o.add(ctx, stuck, kind.subject, kind.orderingKey, 0); err != nil {
				return err
			}
			longest, wal, err := o.timeBystanders(ctx, 3*b.duration)
			rows = append(rows, []string{kind.label, longest.Round(time.Millisecond).String(), fmt.Sprintf("%.1f MB", float64(wal)/1e6),
				verdict(bystanderWait.String(), longest < bystanderWait)})
			return err
		})
		if err != nil {
			return err
		}
	}
	b.report.section("Stuck messages", fmt.Sprintf("A relay starts on %s messages that cannot be sent. For %s, others are enqueued one at a time.",
		whole(stuck), 3*b.duration))
	b.report.table(rows)
	return nil
}

// pile is a migrated database, whose outbox is filled by SQL.
type pile struct {
	*rig
	db   *database
	pool *pgxpool.Pool
}

func (b *bench) withOutbox(ctx context.Context, measure func(*pile) error) error {
	db, err := b.newDatabase(ctx)
	if err != nil {
		return err
	}
	defer db.drop()
	pool, err := pgxpool.New(ctx, db.workerURL)
	if err != nil {
		return err
	}
	defer pool.Close()
	if err := migrations.Up(ctx, pool, ""); err != nil {
		return err
	}
	return measure(&pile{b.rig, db, pool})
}

// add inserts n messages. The subject and the ordering key are SQL, in which n is a message's number.
func (p *pile) add(ctx context.Context, n int, subject, orderingKey string, delay time.Duration) error {
	const envelope = `decode('01', 'hex') || set_byte(decode('00', 'hex'), 0, length(subject)) || convert_to(subject, 'UTF8')`
	_, err := p.pool.Exec(ctx, `INSERT INTO semel.relay_outbox (id, not_before, due_at, consumer, scope, key, hop, parent, subject, ordering_key, envelope, payload)
		SELECT gen_random_uuid(), at, at, 'bench', '', md5('k' || n), '', md5('p' || n), subject, `+orderingKey+`, `+envelope+`, repeat('x', 200)::bytea
		FROM generate_series(1, $1::int) n, LATERAL (SELECT `+subject+` AS subject, clock_timestamp() + $2::interval AS at) m`, n, delay)
	if err == nil {
		_, err = p.pool.Exec(ctx, `ANALYZE semel.relay_outbox`)
	}
	return err
}

func (p *pile) timePurge(ctx context.Context, delayed int) (time.Duration, error) {
	const rounds = 5
	db, err := pg.New(p.pool, "")
	if err != nil {
		return 0, err
	}
	_, err = p.pool.Exec(ctx, `INSERT INTO semel.journal_memos (id, created_at, consumer, scope, key, hop, name, value)
		SELECT gen_random_uuid(), now() - interval '1 day', 'bench', '', md5('m' || n), '', 'memo', '1' FROM generate_series(1, $1::int) n`, rounds*upkeep.PurgeBatch)
	if err := errors.Join(err, p.add(ctx, delayed, `'later'`, `NULL`, time.Hour)); err != nil {
		return 0, err
	}
	purge := task.InboxPurge(db, schema.Consumer{Name: "bench", Retention: time.Hour})
	var took sample
	for range rounds {
		start := time.Now()
		deleted, err := purge.Delete(ctx, upkeep.PurgeBatch)
		if err != nil || deleted != upkeep.PurgeBatch {
			return 0, errors.Join(err, fmt.Errorf("a round deleted %d memos", deleted))
		}
		took = append(took, float64(time.Since(start)))
	}
	return time.Duration(took.median()), nil
}

// timeBystanders runs a relay, and returns the longest time from a message's commit to its being marked sent.
func (p *pile) timeBystanders(ctx context.Context, window time.Duration) (longest time.Duration, wal int64, err error) {
	_, streamErr := p.freshStream(ctx, "BYSTANDERS", "bystander", false)
	box, boxErr := outbox.New(outbox.Config{Name: "bench"})
	relay, relayErr := outbox.NewRelay(outbox.RelayConfig{Pool: p.pool, JetStream: p.js, Logger: slog.New(slog.DiscardHandler)})
	before, walErr := p.db.wal(ctx)
	if err := errors.Join(streamErr, boxErr, relayErr, walErr); err != nil {
		return 0, 0, err
	}
	ctx, stop := context.WithTimeout(ctx, window+patience)
	stopped := make(chan error)
	go func() { stopped <- relay.Run(ctx) }()
	defer func() {
		stop()
		err = errors.Join(err, <-stopped)
	}()
	for i, begun := 0, time.Now(); time.Since(begun) < window; i++ {
		key := fmt.Sprint("bystander-", i)
		err := pgx.BeginFunc(ctx, p.db, func(tx pgx.Tx) error { return box.Enqueue(ctx, tx, "bystander", key, i) })
		start := time.Now()
		relay.Wake()
		for sent := false; err == nil && !sent; time.Sleep(10 * time.Millisecond) {
			err = p.db.QueryRow(ctx, `SELECT EXISTS (SELECT FROM semel.relay_sent WHERE key = $1)`, key).Scan(&sent)
		}
		if err != nil {
			return 0, 0, err
		}
		longest = max(longest, time.Since(start))
	}
	after, err := p.db.wal(ctx)
	return longest, after - before, err
}
