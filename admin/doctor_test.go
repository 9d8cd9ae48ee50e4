package admin_test

import (
	"errors"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel/admin"
	"github.com/semel/semel/internal/dev/devservers"
	"github.com/semel/semel/internal/testing/testenv"
)

// requireFaults requires all that is not OK, but for the replicas that one server lacks.
func (d desk) requireFaults(want string) {
	d.t.Helper()
	findings, err := d.Doctor(d.t.Context())
	d.must(err)
	var got []string
	for _, f := range findings {
		if f.Severity != admin.OK && f.Fix == "" {
			d.t.Errorf("%+v has no fix", f)
		}
		if f.Severity != admin.OK && f.Check != "replicas" {
			got = append(got, f.Check+":"+string(f.Severity))
		}
	}
	if strings.Join(got, " ") != want {
		d.t.Errorf("the faults are %q, want %q", got, want)
	}
}

func TestDoctorChecksStreamsAndDurables(t *testing.T) {
	d := newDesk(t)
	d.requireFaults("unused:warning")
	_, stop := d.deadTasks(1)
	stop()
	d.requireFaults("retention:warning")
	findings, err := d.Doctor(t.Context())
	d.must(err)
	if !slices.ContainsFunc(findings, func(f admin.Finding) bool { return f.Check == "replicas" && f.About == "stream TASKS" }) {
		t.Errorf("one replica went unnoticed: %+v", findings)
	}

	type stream = jetstream.StreamConfig
	type durable = jetstream.ConsumerConfig
	for _, c := range []struct {
		want    string
		stream  stream
		durable durable
	}{
		{want: ""},
		{want: "", stream: stream{MaxMsgs: 10, Discard: jetstream.DiscardNew}},
		{want: "memory_storage:problem", stream: stream{Storage: jetstream.MemoryStorage}},
		{want: "async_persist:problem", stream: stream{PersistMode: jetstream.AsyncPersistMode}},
		{want: "no_ack:problem", stream: stream{NoAck: true}},
		{want: "max_age:problem", stream: stream{MaxAge: 10 * time.Minute}},
		{want: "max_age:warning", stream: stream{MaxAge: 10 * time.Hour}},
		{want: "retention:warning", stream: stream{MaxAge: 1000 * time.Hour}},
		{want: "discard_old:problem", stream: stream{MaxMsgs: 10}},
		{want: "discard_old:problem", stream: stream{MaxBytes: 1 << 20}},
		{want: "max_per_subject:problem", stream: stream{MaxMsgsPerSubject: 1}},
		{want: "rollup:warning message_ttl:warning", stream: stream{AllowRollup: true, AllowMsgTTL: true}},
		{want: "ack_policy:problem", durable: durable{AckPolicy: jetstream.AckAllPolicy}},
		{want: "push:problem", durable: durable{DeliverSubject: "deliver.shop"}},
		{want: "headers_only:problem", durable: durable{HeadersOnly: true}},
		{want: "max_deliver:problem backoff:problem", durable: durable{MaxDeliver: 5, BackOff: []time.Duration{time.Second}}},
		{want: "inactive_threshold:problem", durable: durable{InactiveThreshold: time.Hour}},
		{want: "inactive_threshold:warning", stream: stream{ConsumerLimits: jetstream.StreamConsumerLimits{InactiveThreshold: time.Hour}}},
		{want: "priority_groups:problem", durable: durable{PriorityPolicy: jetstream.PriorityPolicyOverflow, PriorityGroups: []string{"a"}}},
		{want: "max_request_bytes:problem", durable: durable{MaxRequestMaxBytes: 1024}},
		{want: "durable_paused:warning", durable: durable{PauseUntil: new(time.Now().Add(time.Hour))}},
		{want: "durable_in_memory:warning deliver_policy:warning", durable: durable{MemoryStorage: true, DeliverPolicy: jetstream.DeliverNewPolicy}},
	} {
		d.must(d.JS.DeleteStream(t.Context(), "TASKS"))
		if c.stream.Name, c.durable.Durable = "TASKS", "shop"; c.stream.MaxAge == 0 {
			c.stream.MaxAge = 100 * time.Hour
		}
		if tasks := d.StreamWith(c.stream); c.durable.DeliverSubject != "" {
			_, err = tasks.CreatePushConsumer(t.Context(), c.durable)
		} else {
			_, err = tasks.CreateConsumer(t.Context(), c.durable)
		}
		d.must(err)
		d.requireFaults(c.want)
	}
	d.must(d.JS.DeleteStream(t.Context(), "TASKS"))
	d.requireFaults("stream_missing:problem")
	d.StreamWith(stream{Name: "TASKS", Retention: jetstream.InterestPolicy})
	d.requireFaults("no_interest:problem durable_missing:problem")
}

func TestDoctorChecksPostgresAndTheOutbox(t *testing.T) {
	d := newDesk(t)
	d.Park("no_stream")
	d.requireFaults("outbox_stuck:warning no_stream:problem retention:warning")

	d.Exec(`UPDATE semel.relay_outbox SET reason = NULL, subject = 'events.late', not_before = now() - interval '1 h';
		ALTER TABLE semel.journal_memos SET UNLOGGED;
		DO 'BEGIN EXECUTE format(''ALTER DATABASE %I SET synchronous_commit = off'', current_database()); END'`)
	pool := testenv.Pool(t, d.DatabaseURL)
	var err error
	d.Admin, err = admin.New(admin.Config{Pool: pool})
	d.must(err)
	d.requireFaults("unlogged:problem outbox_lag:warning broker:warning")

	d.Admin, err = admin.New(admin.Config{Pool: pool, Schema: "other"})
	d.must(err)
	d.requireFaults("schema_version:problem")
}

func TestDoctorChecksPostgresDurabilityAndStandbys(t *testing.T) {
	t.Parallel()
	env := testenv.NewPrivate(t)
	examine := func(url, want string) {
		t.Helper()
		a, err := admin.New(admin.Config{Pool: testenv.Pool(t, url)})
		if err != nil {
			t.Fatal(err)
		}
		testenv.Eventually(t, "the doctor to find "+want, func() bool { // A setting takes a moment to reach every session.
			findings, err := a.Doctor(t.Context())
			var got []string
			for _, f := range findings {
				if f.About == "Postgres" {
					got = append(got, f.Check+":"+string(f.Severity))
				}
			}
			return err == nil && strings.Join(got, " ") == want
		})
	}
	careless := testenv.NewPrivate(t, func(o *devservers.Options) {
		o.Postgres.Settings = map[string]string{"fsync": "off", "full_page_writes": "off"}
	})
	examine(careless.DatabaseURL, "fsync:problem full_page_writes:warning")
	examine(env.DatabaseURL, "postgres:ok")

	standby, err := env.Postgres.StartStandby(t.Context())
	if errors.Is(err, devservers.ErrUnsupported) && os.Getenv("CI") == "" {
		t.Skip("a standby needs an installed Postgres")
	} else if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = standby.Close() })
	examine(env.DatabaseURL, "postgres:ok")
	examine(standby.URL(), "standby:problem")
	env.Exec(`ALTER SYSTEM RESET synchronous_standby_names`)
	env.Exec(`SELECT pg_reload_conf()`)
	examine(env.DatabaseURL, "async_standby:warning")
}
