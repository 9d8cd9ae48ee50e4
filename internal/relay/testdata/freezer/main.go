// Command freezer is a relay that stops itself with SIGSTOP just before it first
// writes its argument to NATS.
package main

import (
	"bytes"
	"context"
	"log"
	"net"
	"os"
	"os/signal"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel/outbox"
)

type dialer struct{}

func (dialer) Dial(network, address string) (net.Conn, error) {
	conn, err := net.Dial(network, address)
	return freezing{conn}, err
}

type freezing struct{ net.Conn }

var frozen atomic.Bool

func (f freezing) Write(b []byte) (int, error) {
	if !bytes.Contains(b, []byte(os.Args[1])) || frozen.Swap(true) {
		return f.Conn.Write(b)
	}
	woken := make(chan os.Signal, 1)
	signal.Notify(woken, syscall.SIGCONT)
	log.Print("stopping")
	must(syscall.Kill(os.Getpid(), syscall.SIGSTOP))
	<-woken
	// As if the stop had come a moment later, with the deadline already checked.
	must(f.SetWriteDeadline(time.Time{}))
	defer log.Print("written")
	return f.Conn.Write(b)
}

func must(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	pool, err := pgxpool.New(ctx, os.Getenv("DATABASE_URL"))
	must(err)
	conn, err := nats.Connect(os.Getenv("NATS_URL"), nats.SetCustomDialer(dialer{}))
	must(err)
	js, err := jetstream.New(conn)
	must(err)
	relay, err := outbox.NewRelay(outbox.RelayConfig{Pool: pool, JetStream: js, Lease: 2 * time.Second})
	must(err)
	must(relay.Run(ctx))
}
