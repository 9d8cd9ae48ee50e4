package consumer_test

import (
	"context"
	"errors"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/nats-io/nats.go/jetstream"
	"golang.org/x/sync/errgroup"

	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/testing/testenv"
)

func TestConnectSetsUpBareServersAndRunClosesThem(t *testing.T) {
	t.Parallel()
	env := testenv.New(t)
	env.StreamWith(jetstream.StreamConfig{Name: "EVENTS", Subjects: []string{"events.>"}, MaxMsgs: 7})
	setup := consumer.Setup{
		DatabaseURL: env.DatabaseURL, NATSURL: env.NATS.URL(),
		Streams: []jetstream.StreamConfig{{Name: "TASKS", Subjects: []string{"tasks.>"}}, {Name: "EVENTS", Subjects: []string{"events.>"}}},
		SQL:     `CREATE TABLE IF NOT EXISTS notes (note text); CREATE INDEX IF NOT EXISTS by_note ON notes (note)`,
	}
	workers := make([]*consumer.Worker, 3)
	var starts errgroup.Group
	for i := range workers {
		starts.Go(func() (err error) {
			workers[i], err = consumer.Connect(t.Context(), setup, consumer.Config{Stream: "TASKS", Name: "notes", Schema: "own", Logger: testenv.Logger(t)})
			return err
		})
	}
	must(t, starts.Wait())
	w := workers[0]
	workers[1].Close()
	if err := workers[2].Run(t.Context()); err == nil {
		t.Error("a worker with no handler ran")
	}
	if options, size := w.JetStream().Conn().Opts, w.Pool().Config().MaxConns; options.MaxReconnect != -1 || size != 16 {
		t.Errorf("it reconnects %d times, and its pool has %d connections", options.MaxReconnect, size)
	}

	consumer.Handle(w, "tasks.note", func(ctx context.Context, tx pgx.Tx, task *consumer.Task[string]) (string, error) {
		_, err := tx.Exec(ctx, `INSERT INTO notes VALUES ($1)`, task.Data)
		return "noted", err
	})
	r := &rig{Env: env, t: t}
	stop := r.run(w)
	if answer, err := consumer.SubmitAndWait[string](r.ctx(), w.JetStream(), "tasks.note", "n1", "hello"); answer != "noted" {
		t.Fatal(answer, err)
	}
	if err := w.Run(t.Context()); err == nil || w.JetStream().Conn().IsClosed() {
		t.Errorf("a second Run must fail, and leave the first its connections: %v", err)
	}
	stop()
	for i, w := range workers {
		if !w.JetStream().Conn().IsClosed() || w.Pool().Ping(t.Context()) == nil {
			t.Errorf("worker %d has left a connection open", i)
		}
	}
	events, err := env.JS.Stream(t.Context(), "EVENTS")
	if must(t, err); events.CachedInfo().Config.MaxMsgs != 7 {
		t.Error("a stream that existed was changed")
	}
}

func TestConnectSaysWhatFailedAndLeavesNothingOpen(t *testing.T) {
	t.Parallel()
	env := testenv.New(t)
	stopped := testenv.New(t).NATS
	stopped.Stop()
	try := func(cause string, spoil func(*consumer.Setup, *consumer.Config)) {
		setup := consumer.Setup{DatabaseURL: env.DatabaseURL + "&application_name=tried", NATSURL: env.NATS.URL()}
		cfg := consumer.Config{Stream: "TASKS", Name: "notes"}
		spoil(&setup, &cfg)
		if w, err := consumer.Connect(t.Context(), setup, cfg); w != nil || !strings.Contains(errors.Join(err).Error(), cause) {
			t.Errorf("want an error that says %q: %v", cause, err)
		}
	}
	try("use New", func(_ *consumer.Setup, cfg *consumer.Config) { cfg.Pool = env.Pool })
	try("connect to Postgres", func(s *consumer.Setup, _ *consumer.Config) { s.DatabaseURL += "&dbname=absent" })
	try("connect to NATS", func(s *consumer.Setup, _ *consumer.Config) { s.NATSURL = stopped.URL() })
	try("Config.Name", func(_ *consumer.Setup, cfg *consumer.Config) { cfg.Name = "" })
	r := &rig{Env: env, t: t}
	r.wantCount(0, `SELECT count(*) FROM pg_namespace WHERE nspname = 'semel'`)
	try("Setup.SQL", func(s *consumer.Setup, _ *consumer.Config) { s.SQL = "CREATE TABEL" })
	try("create stream", func(s *consumer.Setup, _ *consumer.Config) { s.Streams = []jetstream.StreamConfig{{Name: "A.B"}} })
	r.waitCount(0, `SELECT count(*) FROM pg_stat_activity WHERE application_name = 'tried'`)
}
