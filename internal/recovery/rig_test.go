package recovery_test

import (
	"context"
	"crypto/rand"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/semel/semel/admin"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/internal/broker"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/recovery"
	"github.com/semel/semel/internal/schema"
	"github.com/semel/semel/internal/testing/relaytest"
	"github.com/semel/semel/internal/testing/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

var check = relaytest.Check

// rig is a shop whose database can be swapped for an older copy, while NATS and the bank go on.
type rig struct {
	*relaytest.Rig
	t        *testing.T
	database atomic.Pointer[string]
	admin    *admin.Admin
	bank     bank
	effects  []effect.Declared
}

// bank charges for every call, whatever its reference.
type bank struct {
	mu      sync.Mutex
	charges []string
}

func (b *bank) count() int {
	b.mu.Lock()
	defer b.mu.Unlock()
	return len(b.charges)
}

func (b *bank) references() []string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return slices.Clone(b.charges)
}

func (b *bank) blind() *effect.Effect[int, string] {
	return &effect.Effect[int, string]{Name: "charge", Timeout: 2 * time.Second, Settle: 100 * time.Millisecond,
		Call: func(_ context.Context, reference string, _ int) (string, error) {
			b.mu.Lock()
			defer b.mu.Unlock()
			b.charges = append(b.charges, reference)
			return "paid", nil
		}}
}

func (b *bank) withLookup() *effect.Effect[int, string] {
	charge := b.blind()
	charge.Lookup = func(_ context.Context, reference string, _ int) (string, effect.Status, error) {
		b.mu.Lock()
		defer b.mu.Unlock()
		if slices.Contains(b.charges, reference) {
			return "paid", effect.Done, nil
		}
		return "", effect.Absent, nil
	}
	return charge
}

func newRig(t *testing.T, options ...testenv.Option) *rig {
	r := &rig{Rig: relaytest.New(t, options...), t: t}
	r.Stream("TASKS", "tasks.>")
	r.Exec(`CREATE TABLE orders (key text)`)
	config := r.Pool.Config()
	r.Pool.Close()
	r.database.Store(new(config.ConnConfig.Database))
	config.BeforeConnect = func(_ context.Context, c *pgx.ConnConfig) error {
		c.Database = *r.database.Load()
		return nil
	}
	var err error
	r.Pool, err = pgxpool.NewWithConfig(t.Context(), config)
	check(t, err)
	t.Cleanup(r.Pool.Close)
	r.admin, err = admin.New(admin.Config{Pool: r.Pool, JetStream: r.JS})
	check(t, err)
	return r
}

// backUp copies the database, on which no worker may be running. restore ends all
// sessions, and gives new ones the copy.
func (r *rig) backUp() (restore func()) {
	server, name := testenv.Pool(r.t, testenv.Database(r.t)), "backup_"+strings.ToLower(rand.Text())
	r.Pool.Reset()
	testenv.Eventually(r.t, "the backup", func() bool {
		_, err := server.Exec(r.t.Context(), `CREATE DATABASE `+name+` TEMPLATE `+pgx.Identifier{*r.database.Load()}.Sanitize())
		return err == nil
	})
	r.t.Cleanup(func() {
		_, err := server.Exec(context.Background(), `DROP DATABASE `+name+` WITH (FORCE)`)
		check(r.t, err)
	})
	return func() {
		r.database.Store(&name)
		r.Pool.Reset()
	}
}

type task = consumer.LongTask[int]

// start runs a worker. tasks.short writes a row, tasks.long does so after work, and
// tasks.parent sends a child to tasks.long.
func (r *rig) start(work func(context.Context, *task) error, changes ...func(*consumer.Config)) (stop func()) {
	cfg := consumer.Config{Pool: r.Pool, JetStream: r.JS, Stream: "TASKS", Name: "shop", Lease: 5 * time.Second, Logger: testenv.Logger(r.t)}
	cfg.Effects = r.effects
	for _, change := range changes {
		change(&cfg)
	}
	w, err := consumer.New(cfg)
	check(r.t, err)
	write := func(ctx context.Context, tx pgx.Tx, t *consumer.Task[int]) (int, error) {
		_, err := tx.Exec(ctx, `INSERT INTO orders VALUES ($1)`, t.Key)
		return 0, err
	}
	consumer.Handle(w, "tasks.short", write)
	consumer.Handle(w, "tasks.parent", func(_ context.Context, _ pgx.Tx, t *consumer.Task[int]) (int, error) {
		t.Emit("child", "tasks.long", 1)
		return 0, nil
	})
	consumer.HandleLong(w, "tasks.long", func(ctx context.Context, t *task) (int, error) {
		if err := work(ctx, t); err != nil {
			return 0, err
		}
		tx, err := t.Tx(ctx)
		if err != nil {
			return 0, err
		}
		return write(ctx, tx, &t.Task)
	})
	return r.Go(r.t.Context(), w.Run)
}

func calling(charge *effect.Effect[int, string]) func(context.Context, *task) error {
	return func(ctx context.Context, t *task) error {
		_, err := charge.Do(ctx, "card", t.Data)
		return err
	}
}

func (r *rig) submit(subject, prefix string, n int) {
	for _, key := range relaytest.Keys(prefix, n) {
		check(r.t, consumer.Submit(r.t.Context(), r.JS, subject, key, 100))
	}
}

func (r *rig) await(want int, sql string) {
	r.t.Helper()
	testenv.Eventually(r.t, fmt.Sprint(want, " from ", sql), func() bool { return r.Count(sql) == want })
}

// awaitOrders waits for n orders, each once, and for a mirrored beat that comes after them.
func (r *rig) awaitOrders(n int) {
	r.t.Helper()
	r.await(n, `SELECT count(DISTINCT key) FROM orders`)
	testenv.Eventually(r.t, "the acks", func() bool {
		drained, _ := broker.Drained(r.t.Context(), r.JS, "TASKS", "shop")
		return drained
	})
	if got := r.Count(`SELECT count(*) FROM orders`); got != n {
		r.t.Fatalf("%d orders, want %d", got, n)
	}
	tables, err := pg.New(r.Pool, "")
	check(r.t, err)
	_, _ = recovery.Site{DB: tables, JetStream: r.JS, Consumer: schema.Consumer{Name: "shop", Stream: "TASKS", Durable: "shop"}}.Beat(r.t.Context())
}

func (r *rig) wantAlarm(want bool) {
	r.t.Helper()
	findings, err := r.admin.Doctor(r.t.Context())
	check(r.t, err)
	status, err := r.admin.Status(r.t.Context())
	check(r.t, err)
	inDoctor := slices.ContainsFunc(findings, func(f admin.Finding) bool { return f.Check == "lost_commits" && f.Severity == admin.Problem })
	if inDoctor != want || (len(status.Losses) > 0) != want {
		r.t.Fatalf("want the alarm to be %v; doctor has %+v, and status %+v", want, findings, status.Losses)
	}
}

func (r *rig) recover() admin.Recovery {
	r.t.Helper()
	recovered, err := r.admin.Recover(r.t.Context(), admin.RecoverRequest{Actor: "ada"})
	if err != nil || len(recovered) != 1 {
		r.t.Fatalf("recovered %+v: %v", recovered, err)
	}
	return recovered[0]
}

func (r *rig) wantCharges(want int) {
	r.t.Helper()
	if got := r.bank.count(); got != want {
		r.t.Errorf("the bank made %d charges, want %d", got, want)
	}
}

// lose runs one order, backs up, runs n more on a subject, and restores. No worker is left running.
func (r *rig) lose(subject string, n int, work func(context.Context, *task) error) {
	r.t.Helper()
	stop := r.start(work)
	r.submit("tasks.short", "kept", 1)
	r.awaitOrders(1)
	stop()
	restore := r.backUp()
	stop = r.start(work)
	r.submit(subject, "lost", n)
	r.awaitOrders(1 + n)
	stop()
	restore()
}
