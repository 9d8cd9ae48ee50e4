package admin_test

import (
	"bytes"
	"errors"
	"net"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel/admin"
	"github.com/semel/semel/internal/dev/devservers"
	"github.com/semel/semel/internal/testing/testenv"
)

func TestALaterErasureDeletesTheMessagesThatTheFirstLeft(t *testing.T) {
	d := newDesk(t)
	d.shipping()
	d.ship("acme", "o1", "1 Elm Street")
	d.ship("acme", "o2", "2 Oak Street")
	request := admin.EraseRequest{Scope: "acme", Root: "o1"}
	d.erase(request)
	d.erase(request)
	d.Exec(`DELETE FROM semel.task_keys`) // Their retention ends.
	request.DeleteMessages = true
	erasure := d.erase(request)
	left := d.Env.Messages("MAIL")
	if len(erasure.Messages) != 2 || len(left) != 1 || !strings.Contains(string(left[0].Data), "Oak") {
		t.Errorf("the erasure has the messages %+v, and %d are left in MAIL", erasure.Messages, len(left))
	}
	d.require(0, `SELECT count(*) FROM semel.admin_erased_messages`)
}

// lagging is a connection on which a consumer reports nothing pending, as one does whose replica of the stream lags.
type lagging struct {
	net.Conn
	misled *atomic.Bool
}

func (l lagging) Dial(network, address string) (conn net.Conn, err error) {
	l.Conn, err = net.Dial(network, address)
	return l, err
}

func (l lagging) Read(p []byte) (int, error) {
	n, err := l.Conn.Read(p)
	if at := bytes.Index(p[:n], []byte(`"num_pending":1`)); at >= 0 {
		copy(p[at:], `"num_pending":0`)
		l.misled.Store(true)
	}
	return n, err
}

func TestErasingDeletesNothingWhileAConsumersNodeLagsOrIsDown(t *testing.T) {
	d := newDesk(t)
	cluster, err := devservers.StartCluster(t.Context())
	d.must(err)
	t.Cleanup(func() { _ = cluster.Close() })
	_, js := testenv.Connect(t, cluster.URL())
	stream, err := js.CreateStream(t.Context(), jetstream.StreamConfig{Name: "MAIL", Subjects: []string{"mail.>"}, Replicas: 3})
	d.must(err)
	const id = "0198c0de-0000-7000-8000-000000000001"
	_, err = js.Publish(t.Context(), "mail.shipped", []byte("1 Elm Street"), jetstream.WithMsgID(id))
	d.must(err)
	d.Exec(`INSERT INTO semel.admin_erased_messages VALUES ($1, 'MAIL', 1, '', 'child', '', 'o1', 'mail.shipped')`, id)
	reader, err := stream.CreateConsumer(t.Context(), jetstream.ConsumerConfig{Durable: "reader", Replicas: 1})
	d.must(err)
	d.must(cluster.WaitCurrent(t.Context(), "MAIL"))
	var misled atomic.Bool
	_, slow := testenv.Connect(t, cluster.URL(), nats.SetCustomDialer(lagging{misled: &misled}))
	misinformed, err := admin.New(admin.Config{Pool: d.Pool, JetStream: slow})
	d.must(err)
	testenv.Eventually(t, "the erasure is refused, though nothing seems pending", func() bool {
		misled.Store(false)
		_, err = misinformed.Erase(t.Context(), admin.EraseRequest{Key: "o1", DeleteMessages: true, Actor: "tester"})
		if err == nil {
			t.Fatal("a message that its reader has not had was deleted")
		}
		return misled.Load() && errors.Is(err, admin.ErrUnfinished)
	})

	down := slices.IndexFunc(cluster.Nodes, func(n *devservers.NATS) bool { return n.Server().Name() == reader.CachedInfo().Cluster.Leader })
	conn, err := nats.Connect(cluster.Nodes[(down+1)%len(cluster.Nodes)].URL())
	d.must(err)
	defer conn.Close()
	js, err = jetstream.New(conn)
	d.must(err)
	cluster.Nodes[down].Stop()

	operator, err := admin.New(admin.Config{Pool: d.Pool, JetStream: js})
	d.must(err)
	testenv.Eventually(t, "the erasure is refused", func() bool { // It fails otherwise while leaders are elected.
		_, err = operator.Erase(t.Context(), admin.EraseRequest{Key: "o1", DeleteMessages: true, Actor: "tester"})
		return err == nil || errors.Is(err, admin.ErrUnfinished)
	})
	if err == nil || !strings.Contains(err.Error(), "reader does not answer") {
		t.Errorf("got %v, want a refusal that names the consumer", err)
	}
}
