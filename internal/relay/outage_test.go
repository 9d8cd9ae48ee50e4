package relay_test

import (
	"context"
	"log/slog"
	"net"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/nats-io/nats.go"

	"github.com/semel/semel/internal/kit/probe"
	"github.com/semel/semel/internal/testing/relaytest"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/internal/testing/wirefault"
	"github.com/semel/semel/outbox"
)

func behindNATSProxy(t *testing.T, r *relaytest.Rig, options ...nats.Option) (*wirefault.NATS, outbox.RelayConfig) {
	t.Helper()
	proxy, err := wirefault.StartNATS(r.NATS.URL())
	check(t, err)
	t.Cleanup(proxy.Close)
	_, js := testenv.Connect(t, proxy.URL(), options...)
	return proxy, outbox.RelayConfig{JetStream: js, Lease: 2 * time.Second}
}

func behindPostgresProxy(t *testing.T, r *relaytest.Rig) (*wirefault.Postgres, outbox.RelayConfig) {
	t.Helper()
	proxy, err := wirefault.StartPostgres(r.DatabaseURL)
	check(t, err)
	t.Cleanup(proxy.Close)
	return proxy, outbox.RelayConfig{Pool: testenv.Pool(t, proxy.URL()), Lease: 2 * time.Second}
}

func TestLostAckBringsNoSecondCopy(t *testing.T) {
	r := relaytest.New(t)
	proxy, cfg := behindNATSProxy(t, r)
	lost := proxy.DropPubAcks(wirefault.Match{Marker: subject})
	keys := relaytest.Keys("k", 20)
	r.Enqueue(subject, keys)
	r.Relay(cfg)
	r.WantOnce(keys...)
	r.WantUnverified(0)
	if lost.Fired() != 20 {
		t.Errorf("%d acks were dropped, want 20", lost.Fired())
	}
}

func TestRetryKeepsTheMessageID(t *testing.T) {
	r := relaytest.New(t)
	config := relaytest.Events()
	config.Duplicates = time.Hour
	r.StreamWith(config)
	r.Enqueue(subject, []string{"k"})
	r.Crash(probe.AfterPublish, "k")
	check(t, events(t, r).Purge(t.Context())) // Only the broker's own memory of the id is left.
	r.Relay(outbox.RelayConfig{})
	r.WantOnce()
	r.WantUnverified(0)
}

func TestCommitOfUnknownFateBringsNoSecondCopy(t *testing.T) {
	t.Parallel()
	for name, marker := range map[string]string{"sending": "floor_created = r.floor_created", "sent": "WITH sent AS"} {
		t.Run(name, func(t *testing.T) {
			r := relaytest.New(t)
			proxy, cfg := behindPostgresProxy(t, r)
			lost := proxy.DropCommitReply(wirefault.Match{Marker: marker, Times: 1})
			r.Enqueue(subject, []string{"a", "b"})
			r.Relay(cfg)
			testenv.Receive(t, "the fault", lost.Hit())
			r.WantOnce("a", "b")
			if n := r.Count(`SELECT count(*) FROM semel.relay_sent WHERE NOT unverified`); n != 2 {
				t.Errorf("%d sent rows, want 2", n)
			}
		})
	}
}

func TestNothingIsPublishedLateFromAReconnectBuffer(t *testing.T) {
	r := relaytest.New(t)
	proxy, cfg := behindNATSProxy(t, r)
	cutOff := r.NewRelay(cfg)
	publishing := make(chan struct{})
	cut := sync.OnceFunc(func() {
		defer close(publishing)
		proxy.Cut()
		for cutOff.Health() == nil && t.Context().Err() == nil { // Until its client knows.
			time.Sleep(time.Millisecond)
		}
	})
	r.Enqueue(subject, []string{"k"})
	r.Go(probe.With(t.Context(), func(e probe.Event) {
		if e.Step == probe.BeforePublish {
			cut()
		}
	}), cutOff.Run)
	testenv.Receive(t, "the cut", publishing)

	stop := r.Go(t.Context(), r.NewRelay(outbox.RelayConfig{}).Run)
	r.WantOnce("k")
	stop()
	r.OutlastWindow()
	proxy.Heal()
	r.Enqueue(subject, []string{"afterwards"}) // It follows on the same connection.
	r.WantOnce("k", "afterwards")
}

func TestRelayReplacesAConnectionThatWentSilentWhileIdle(t *testing.T) {
	r := relaytest.New(t)
	proxy, cfg := behindNATSProxy(t, r, nats.MaxPingsOutstanding(1000)) // The client would never notice.
	r.Relay(cfg)
	r.Enqueue(subject, []string{"before"})
	r.Sent("before")
	time.Sleep(300 * time.Millisecond) // Its next step is then a question about the stream, and not a publish.

	forgotten := proxy.Forget()
	defer forgotten.Stop()
	r.Enqueue(subject, []string{"after"})
	r.WantOnce("before", "after")
	r.WantUnverified(0)
}

func TestBatchForSeveralStreamsOfADistantBrokerIsNotStuck(t *testing.T) {
	r := relaytest.New(t)
	proxy, cfg := behindNATSProxy(t, r)
	proxy.SetDistance(150 * time.Millisecond)
	r.Stream("OTHER", "other.>")
	keys := relaytest.Keys("k", 20)
	for _, key := range keys {
		r.Enqueue(subject, []string{key})
		r.Enqueue("other.done", []string{"other-" + key})
	}
	var log strings.Builder
	cfg.Pool, cfg.Lease, cfg.Logger = r.Pool, time.Minute, slog.New(slog.NewTextHandler(&log, nil))
	relay, err := outbox.NewRelay(cfg)
	check(t, err)
	stop := r.Go(t.Context(), relay.Run)
	r.WantOnce(keys...)
	stop()
	if strings.Contains(log.String(), "stuck") {
		t.Error(log.String())
	}
}

func TestChainThatOutlastsALeaseKeepsItsClaim(t *testing.T) {
	r := relaytest.New(t)
	proxy, cfg := behindNATSProxy(t, r)
	proxy.SetDistance(40 * time.Millisecond)
	keys := relaytest.Keys("k", 200) // They take at least five times as long as a claim may be acted on.
	r.Enqueue(subject, keys, outbox.OrderingKey("a"))
	r.Exec(`CREATE TABLE claims (token uuid);
		CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN INSERT INTO claims VALUES (NEW.token); RETURN NEW; END';
		CREATE TRIGGER note BEFORE UPDATE ON semel.relay_outbox FOR EACH ROW EXECUTE FUNCTION note()`)
	r.Relay(cfg)
	r.Drained()
	if got := r.Stored(); !slices.Equal(got, keys) {
		t.Errorf("stored %v", got)
	}
	if claims := r.Count(`SELECT count(DISTINCT token) FROM claims`); claims < 1 || claims > 3 { // A busy machine may cost it one or two.
		t.Errorf("the chain was claimed %d times", claims)
	}
}

func TestRelayTakesLessWhenItsClaimsRunOut(t *testing.T) {
	r := relaytest.New(t)
	keys := relaytest.Keys("k", 300)
	r.Enqueue(subject, keys)
	// Claiming them all at once takes longer than the claim may be acted on.
	r.Exec(`CREATE FUNCTION slowly() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_sleep(0.003); RETURN NEW; END';
		CREATE TRIGGER slowly BEFORE UPDATE ON semel.relay_outbox FOR EACH ROW WHEN (NEW.token IS NOT NULL) EXECUTE FUNCTION slowly()`)
	r.Relay(outbox.RelayConfig{Lease: time.Second})
	r.WantOnce(keys...)
}

func TestSearchThatFailsPublishesNothing(t *testing.T) {
	r := relaytest.New(t, relaytest.Denying("$JS.API.STREAM.MSG.GET.>"))
	r.Enqueue(subject, []string{"settled", "k"})
	r.Crash(probe.AfterPublish, "k")
	r.OutlastWindow()
	r.Enqueue(subject, []string{"bystander"})
	stop := r.Go(t.Context(), r.NewRelay(outbox.RelayConfig{JetStream: r.Limited(), Lease: 2 * time.Second}).Run)
	r.Sent("bystander")
	// The first relay was only slow, and takes a row from under the search. That
	// cancels it, and is not the other row's fault.
	r.Exec(`DELETE FROM semel.relay_outbox WHERE key = 'settled'`)
	// The search outlasts the lease, so only a claim that is renewed can record this.
	if text := r.Stuck("k", "no_answer"); !strings.Contains(text, "earlier copy") || strings.Contains(text, "canceled") {
		t.Errorf("the error is %q", text)
	}
	stop()
	r.Relay(outbox.RelayConfig{})
	r.WantOnce("settled", "k", "bystander")
}

func TestStreamThatIsSilentHoldsUpNoOther(t *testing.T) {
	r := relaytest.New(t, relaytest.Denying("$JS.API.STREAM.INFO.SILENT"))
	r.Stream("SILENT", "silent.>")
	for _, key := range relaytest.Keys("s", 200) {
		r.Enqueue("silent."+key, []string{key})
	}
	r.Enqueue(subject, []string{"bystander"})
	r.Relay(outbox.RelayConfig{JetStream: r.Limited(), Lease: 2 * time.Second})
	r.Sent("bystander")
	r.Stuck("s-199", "no_answer")
}

func TestOutagesAreWaitedOutAtABoundedRate(t *testing.T) {
	t.Parallel()
	for name, behind := range map[string]func(*testing.T, *relaytest.Rig) (*wirefault.Proxy, outbox.RelayConfig){
		"Postgres": func(t *testing.T, r *relaytest.Rig) (*wirefault.Proxy, outbox.RelayConfig) {
			proxy, cfg := behindPostgresProxy(t, r)
			return &proxy.Proxy, cfg
		},
		"NATS": func(t *testing.T, r *relaytest.Rig) (*wirefault.Proxy, outbox.RelayConfig) {
			// The user's connection gives up at once, and the relay's must not.
			proxy, cfg := behindNATSProxy(t, r, nats.NoReconnect(), nats.ReconnectWait(time.Second))
			return &proxy.Proxy, cfg
		},
	} {
		for _, when := range []string{"at the start", "later"} {
			t.Run(name+" "+when, func(t *testing.T) {
				r := relaytest.New(t)
				proxy, cfg := behind(t, r)
				if when == "at the start" {
					proxy.Cut()
				}
				relay := r.Relay(cfg)
				r.Enqueue(subject, []string{"before"})
				if when == "later" {
					r.Drained()
					proxy.Cut()
				}
				start, accepted := time.Now(), proxy.Stats().Accepted
				r.Enqueue(subject, []string{"during"})
				testenv.Eventually(t, "some attempts", func() bool {
					relay.Wake()
					return relay.Health() != nil && proxy.Stats().Accepted > accepted && time.Since(start) > time.Second
				})
				if n := proxy.Stats().Accepted - accepted; float64(n) > 10+5*time.Since(start).Seconds() {
					t.Errorf("%d connections in %s", n, time.Since(start))
				}
				proxy.Heal()
				r.WantOnce("before", "during")
				testenv.Eventually(t, "health", func() bool { return relay.Health() == nil })
			})
		}
	}
}

func TestOutageOfAnHourKeepsItsBackoff(t *testing.T) {
	r := relaytest.New(t)
	config, err := pgxpool.ParseConfig(r.DatabaseURL)
	check(t, err)
	var dials atomic.Int64
	config.ConnConfig.LookupFunc = func(context.Context, string) ([]string, error) { return []string{"127.0.0.1"}, nil }
	config.ConnConfig.DialFunc = func(context.Context, string, string) (net.Conn, error) { return nil, net.ErrClosed }
	// Time moves only while nothing waits on a socket, so both servers are away.
	r.Conn.Close()
	r.Conn.Opts.CustomDialer = refusingDialer{&dials}
	synctest.Test(t, func(t *testing.T) {
		pool, err := pgxpool.NewWithConfig(t.Context(), config)
		check(t, err)
		defer pool.Close()
		ctx, cancel := context.WithTimeout(t.Context(), time.Hour)
		defer cancel()
		check(t, r.NewRelay(outbox.RelayConfig{Pool: pool}).Run(ctx))
	})
	if n := dials.Load(); n < 3600/5 || n > 3600/3 {
		t.Errorf("%d attempts in an hour, want one about every 5 seconds", n)
	}
}

type refusingDialer struct{ dials *atomic.Int64 }

func (d refusingDialer) Dial(string, string) (net.Conn, error) {
	d.dials.Add(1)
	return nil, net.ErrClosed
}
