package devservers

import (
	"context"
	"errors"
	"os"
	"strconv"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

func startNATS(t *testing.T, opts NATSOptions) *NATS {
	t.Helper()
	n, err := StartNATS(opts)
	must(t, err)
	t.Cleanup(func() { must(t, n.Close()) })
	return n
}

func connectNATS(t *testing.T, url string, options ...nats.Option) jetstream.JetStream {
	t.Helper()
	conn, err := nats.Connect(url, append(options,
		nats.Timeout(time.Minute), nats.MaxReconnects(-1), nats.ReconnectWait(20*time.Millisecond))...)
	must(t, err)
	t.Cleanup(conn.Close)
	js, err := jetstream.New(conn)
	must(t, err)
	return js
}

// retry repeats a request, which may be lost while servers come and go.
func retry(t *testing.T, what string, request func(context.Context) error) {
	t.Helper()
	must(t, waitFor(t.Context(), what, func(ctx context.Context) (bool, error) {
		ctx, cancel := context.WithTimeout(ctx, 2*time.Second)
		defer cancel()
		err := request(ctx)
		return err == nil, err
	}))
}

func createStream(t *testing.T, js jetstream.JetStream, replicas int) {
	t.Helper()
	retry(t, "a stream", func(ctx context.Context) error {
		_, err := js.CreateStream(ctx, jetstream.StreamConfig{
			Name: "TASKS", Subjects: []string{"tasks"}, Replicas: replicas, Duplicates: time.Hour,
		})
		return err
	})
}

// publishAs publishes a message and checks that it gets that sequence, which it
// does only if the stream still has those before it.
func publishAs(t *testing.T, js jetstream.JetStream, sequence int) {
	t.Helper()
	retry(t, "a publish", func(ctx context.Context) error {
		ack, err := js.Publish(ctx, "tasks", nil, jetstream.WithMsgID(strconv.Itoa(sequence)))
		if err == nil && ack.Sequence != uint64(sequence) {
			t.Fatalf("message %d got sequence %d", sequence, ack.Sequence)
		}
		return err
	})
}

func TestNATSRestartsOnTheSamePortAndStore(t *testing.T) {
	t.Parallel()
	n := startNATS(t, NATSOptions{MaxPayload: 4096})
	js := connectNATS(t, n.URL())
	if got := js.Conn().MaxPayload(); got != 4096 {
		t.Fatalf("the payload limit is %d", got)
	}
	createStream(t, js, 1)
	publishAs(t, js, 1)

	_, err := StartNATS(NATSOptions{Port: n.opts.Port})
	wantError(t, err, "the port is in use")

	n.Stop()
	eventually(t, "the port to close", func() bool { return !listening(t, n.URL()) })
	must(t, n.Start())
	publishAs(t, js, 2)

	must(t, n.Close())
	if _, err := os.Stat(n.StoreDir()); !errors.Is(err, os.ErrNotExist) {
		t.Fatalf("the store is still there: %v", err)
	}
	wantError(t, n.Start(), "closed")
}

func TestNATSKeepsAGivenDir(t *testing.T) {
	t.Parallel()
	opts := NATSOptions{Dir: t.TempDir()}
	first := startNATS(t, opts)
	js := connectNATS(t, first.URL())
	createStream(t, js, 1)
	publishAs(t, js, 1)
	must(t, first.Close())
	publishAs(t, connectNATS(t, startNATS(t, opts).URL()), 2)
}

func TestNATSSaysWhyItCannotStart(t *testing.T) {
	t.Parallel()
	_, err := StartNATS(NATSOptions{Dir: os.Args[0]})
	wantError(t, err, "JetStream", "director")
}

func TestNATSDemandsCredentialsAndTLS(t *testing.T) {
	t.Parallel()
	config, _, err := SelfSigned()
	must(t, err)
	for _, opts := range []NATSOptions{{TLS: config, User: "worker", Password: "p@ss/word"}, {TLS: config, Token: "token"}} {
		n := startNATS(t, opts)
		createStream(t, connectNATS(t, n.URL(), nats.Secure(config)), 1)

		_, err = nats.Connect(n.Addr(), nats.Secure(config), nats.Timeout(time.Minute))
		wantError(t, err, "Authorization")
		_, err = nats.Connect(n.URL(), nats.Timeout(time.Minute))
		wantError(t, err, "certificate")
	}
}

func TestAClusterOutlivesItsLeaders(t *testing.T) {
	t.Parallel()
	ctx := t.Context()
	c, err := StartCluster(ctx)
	must(t, err)
	t.Cleanup(func() { must(t, c.Close()) })
	js := connectNATS(t, c.URL())
	createStream(t, js, 3)
	publishAs(t, js, 1)

	for sequence := 2; sequence <= 3; sequence++ {
		must(t, c.WaitCurrent(ctx, "TASKS"))
		old, err := c.Leader(ctx, "TASKS")
		must(t, err)
		old.Stop()
		successor, err := c.Leader(ctx, "TASKS")
		must(t, err)
		if successor == old {
			t.Fatal("a stopped node leads")
		}
		publishAs(t, js, sequence)
		must(t, old.Start())
	}
}
