//go:build deployment

package deployment_test

import (
	"crypto/rand"
	"fmt"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel"
	"github.com/semel/semel/admin"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/broker"
	"github.com/semel/semel/internal/dev/devservers"
	"github.com/semel/semel/internal/dev/process"
	"github.com/semel/semel/internal/testing/testenv"
)

const placeOrder = "tasks.orders.place"

func readmeWorker(t *testing.T) string {
	readme, err := os.ReadFile("../../../README.md")
	must(t, err)
	worker := regexp.MustCompile("(?s)```go\n(package main\n.*?)```").FindSubmatch(readme)
	if worker == nil {
		t.Fatal("the README has no Go block that starts with package main")
	}
	return string(worker[1])
}

// buildReadmeWorker has the environment stand for the edits of a deploy: NAME, FORMER_NAME and SUBJECTS.
func buildReadmeWorker(t *testing.T) string {
	source := readmeWorker(t)
	for text, edited := range map[string]string{
		`Name: "orders"`: `Name: os.Getenv("NAME"), FormerName: os.Getenv("FORMER_NAME")`,
		`consumer.Handle(w, "` + placeOrder + `", place)`: `for _, s := range strings.Fields(os.Getenv("SUBJECTS")) { consumer.Handle(w, s, place) }`,
		`"syscall"`: `"strings"; "syscall"`,
	} {
		if !strings.Contains(source, text) {
			t.Fatalf("the README's worker has no %s", text)
		}
		source = strings.Replace(source, text, edited, 1)
	}
	program := filepath.Join(t.TempDir(), "worker")
	must(t, os.WriteFile(program+".go", []byte(source), 0o600))
	command(t, "", nil, "go", "build", "-ldflags=-w", "-o", program, program+".go")
	return program
}

// shop is the README's worker and its servers.
type shop struct {
	*testenv.Env
	t       *testing.T
	program string
}

func newShop(t *testing.T, env *testenv.Env, program string) *shop {
	env.Stream("TASKS", "tasks.>")
	env.Exec(`CREATE TABLE orders (order_id text, sku text, quantity int, cents int)`)
	return &shop{env, t, program}
}

func (s *shop) deploy(edits ...string) *process.Process {
	env := []string{"DATABASE_URL=" + s.DatabaseURL, "NATS_URL=" + s.Conn.ConnectedUrl(), "NAME=orders", "FORMER_NAME=", "SUBJECTS=" + placeOrder}
	return testenv.Start(s.t, process.Options{Path: s.program, Env: append(env, edits...)})
}

// send sends the orders from, …, to-1. With no Nats-Msg-Id, the broker drops none as a duplicate.
func (s *shop) send(subject string, from, to int) {
	for n := from; n < to; n++ {
		_, err := s.JS.PublishMsg(s.t.Context(), &nats.Msg{
			Subject: subject, Header: nats.Header{semel.HeaderKey: {fmt.Sprint("o", n)}}, Data: fmt.Appendf(nil, `{"order_id":"o%d","quantity":1}`, n),
		})
		must(s.t, err)
	}
}

// finish stops a worker once it has placed n orders and acked all, and requires one row for each.
func (s *shop) finish(worker *process.Process, durable string, n int) {
	s.t.Helper()
	testenv.Eventually(s.t, fmt.Sprint(n, " orders"), func() bool {
		must(s.t, worker.Alive())
		drained, _ := broker.Drained(s.t.Context(), s.JS, "TASKS", durable)
		return drained && s.Count(`SELECT count(DISTINCT order_id) FROM orders`) == n && s.Count(`SELECT count(*) FROM semel.relay_unsent`) == 0
	})
	testenv.Drain(s.t, worker)
	if rows := s.Count(`SELECT count(*) FROM orders`); rows != n {
		s.t.Errorf("%d rows for %d orders", rows, n)
	}
}

func (s *shop) wantEvents(n int) {
	s.t.Helper()
	if events := len(s.Messages("EVENTS")); events != n {
		s.t.Errorf("%d events for %d orders", events, n)
	}
}

// backUp copies the database of a private server. restore puts the copy in its place.
func (s *shop) backUp() (restore func()) {
	address, err := url.Parse(s.DatabaseURL)
	must(s.t, err)
	live, backup := address.Path[1:], "backup_"+strings.ToLower(rand.Text())
	address.Path = "/postgres"
	server := testenv.Pool(s.t, address.String())
	s.Pool.Reset()
	testenv.Eventually(s.t, "the backup", func() bool {
		_, err := server.Exec(s.t.Context(), `CREATE DATABASE `+backup+` TEMPLATE `+pgx.Identifier{live}.Sanitize())
		return err == nil
	})
	return func() {
		address.Path = "/" + backup
		s.DatabaseURL, s.Pool = address.String(), testenv.Pool(s.t, address.String())
	}
}

func (s *shop) recover() {
	s.t.Helper()
	a, err := admin.New(admin.Config{Pool: s.Pool, JetStream: s.JS})
	must(s.t, err)
	recovered, err := a.Recover(s.t.Context(), admin.RecoverRequest{Actor: "ada"})
	if err != nil || len(recovered) != 1 || recovered[0].From != 11 {
		s.t.Fatalf("recovered %+v, %v; want a rewind to 11", recovered, err)
	}
}

func TestTheREADMEsWorkerIsSafeWithNoSettingChanged(t *testing.T) {
	program := buildReadmeWorker(t)
	run := func(name string, test func(*testing.T, *shop), options ...testenv.Option) {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, newShop(t, testenv.NewPrivate(t, options...), program))
		})
	}
	run("a handler added late", func(_ *testing.T, s *shop) {
		s.send("tasks.orders.again", 0, 10)
		s.send(placeOrder, 10, 20)
		s.finish(s.deploy(), "orders", 10)
		s.finish(s.deploy("SUBJECTS=tasks.orders.again "+placeOrder), "orders", 20)
		s.wantEvents(20)
	})
	run("a rename", func(t *testing.T, s *shop) {
		s.send(placeOrder, 0, 20)
		s.finish(s.deploy(), "orders", 20)
		refused := s.deploy("NAME=shop")
		if code := testenv.Wait(t, refused); code == 0 || !strings.Contains(refused.Output(), "Config.FormerName") {
			t.Fatalf("the new name exits with %d:\n%s", code, refused.Output())
		}
		s.send(placeOrder, 15, 25)
		s.finish(s.deploy("NAME=shop", "FORMER_NAME=orders"), "shop", 25)
		s.wantEvents(25)
	})
	run("a crash with synchronous_commit off", func(t *testing.T, s *shop) {
		s.send(placeOrder, 0, 1)
		s.finish(s.deploy(), "orders", 1)
		s.Exec(`CHECKPOINT`)
		worker := s.deploy()
		for n := 1; n < 20; n++ {
			_, err := consumer.SubmitAndWait[string](t.Context(), s.JS, placeOrder, fmt.Sprint("o", n), map[string]any{"order_id": fmt.Sprint("o", n), "quantity": 1})
			must(t, err)
		}
		must(t, s.Postgres.Crash())
		must(t, s.Postgres.Start(t.Context()))
		s.Pool.Reset()
		if rows := s.Count(`SELECT count(*) FROM orders`); rows != 20 {
			t.Fatalf("%d of the 20 orders that were confirmed are left", rows)
		}
		testenv.Drain(t, worker)
	}, func(o *devservers.Options) {
		o.Postgres.Settings = map[string]string{"synchronous_commit": "off", "wal_writer_delay": "10s"}
	})
	run("a restore and a resend", func(_ *testing.T, s *shop) {
		s.send(placeOrder, 0, 10)
		s.finish(s.deploy(), "orders", 10)
		restore := s.backUp()
		s.send(placeOrder, 10, 20)
		s.finish(s.deploy(), "orders", 20)
		restore()
		s.send(placeOrder, 5, 15)
		s.finish(s.deploy(), "orders", 15)
		s.wantEvents(20)
		s.recover()
		s.finish(s.deploy(), "orders", 20)
		s.wantEvents(20)
	})
	t.Run("a restore after NATS 2.10 has moved the stream's creation", func(t *testing.T) {
		t.Parallel()
		env := testenv.NewPrivate(t)
		options := natsOptions(buildNATS(t, "2.10.29"), newStore(t, env), freePort(t))
		server := testenv.Start(t, options)
		env.Conn, env.JS = testenv.Connect(t, "nats://127.0.0.1:"+options.Args[len(options.Args)-1], nats.RetryOnFailedConnect(true))
		answers := func() bool {
			_, err := env.JS.AccountInfo(t.Context())
			return err == nil
		}
		restart := func() {
			_, err := server.Stop(t.Context())
			must(t, err)
			server = testenv.Start(t, options)
			testenv.Eventually(t, "NATS", answers)
		}
		testenv.Eventually(t, "NATS", answers)
		s := newShop(t, env, program)
		created := s.Stream("TASKS", "tasks.>").CachedInfo().Created
		s.send(placeOrder, 0, 10)
		s.finish(s.deploy(), "orders", 10)
		restore := s.backUp()
		s.send(placeOrder, 10, 20)
		s.finish(s.deploy(), "orders", 20)
		restart()
		s.StreamWith(jetstream.StreamConfig{Name: "TASKS", Subjects: []string{"tasks.>"}, Description: "updated"})
		restart()
		if s.Stream("TASKS", "tasks.>").CachedInfo().Created.Equal(created) {
			t.Fatal("the server has kept the time of creation")
		}
		restore()
		s.recover()
		s.finish(s.deploy(), "orders", 20)
	})
}
