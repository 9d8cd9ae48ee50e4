package broker

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/semel/semel/internal/kit/pace"
)

// NATS reports neither a link that has gone silent nor an ack that it refused, so
// the feed asks about both.

// unansweredLimit is how many questions in a row may go unanswered for no known cause.
const unansweredLimit = 3

// patience is how long the feed waits for NATS to answer.
func (f *Feed) patience() time.Duration {
	return min(max(f.cfg.Lease/4, time.Second), 10*time.Second)
}

// WatchLink reconnects if the connection goes silent, as it does when a firewall
// forgets it. The client's own pings take six minutes to notice. Start it before
// Bind, because a worker that is starting waits for NATS too.
func (f *Feed) WatchLink(ctx context.Context) {
	conn := f.cfg.JetStream.Conn()
	unanswered := 0
	every := min(f.cfg.Lease/4, 5*time.Second)
	pace.Repeat(ctx, every, func() time.Duration {
		before := conn.Stats()
		if !conn.IsConnected() || !f.pingTimesOut(ctx, conn) {
			unanswered = 0
			return every
		}
		unanswered++
		after := conn.Stats()
		congested := after.InBytes > before.InBytes && unanswered < unansweredLimit
		if congested || after.Reconnects != before.Reconnects || !conn.IsConnected() {
			return every
		}
		f.cfg.Logger.Warn("semel: the connection to NATS has gone silent; reconnecting", "waited", f.patience())
		_ = conn.ForceReconnect() // It fails only on a closed connection, which ends the feed.
		unanswered = 0
		return every
	})
}

// pingTimesOut waits in steps, so that a process that was itself stopped for a
// while does not blame the link.
func (f *Feed) pingTimesOut(ctx context.Context, conn *nats.Conn) bool {
	const steps = 4
	pinging, cancel := context.WithTimeout(ctx, time.Hour)
	defer cancel()
	ended := make(chan struct{})
	go func() {
		defer close(ended)
		_ = conn.FlushWithContext(pinging) // Any end but ours shows that the client knows how its link is.
	}()
	for range steps {
		select {
		case <-ended:
			return false
		case <-time.After(f.patience() / steps):
		}
	}
	return true
}

// watchAcks checks, while acks are being sent, that the server takes them. It says
// "in progress" of a message that has been acked, which changes nothing and is
// answered.
func (f *Feed) watchAcks(ctx context.Context) {
	conn := f.cfg.JetStream.Conn()
	confirmed, unanswered := "", 0
	const every = time.Second
	pace.Repeat(ctx, every, func() time.Duration {
		subject := f.held.lastAcked()
		if subject == confirmed || !conn.IsConnected() {
			return every
		}
		asking, cancel := context.WithTimeout(ctx, time.Second)
		_, err := conn.RequestWithContext(asking, subject, []byte("+WPI"))
		cancel()
		denial := denied(conn, "$JS.ACK.")
		switch {
		case ctx.Err() != nil:
		case err == nil:
			confirmed, unanswered = subject, 0
			_ = f.acks.Set(nil)
		case denial != nil:
			_ = f.acks.Set(fmt.Errorf("this user may not ack, so tasks come again and again; allow it $JS.ACK.%[1]s.%[2]s.> and $JS.ACK.*.*.%[1]s.%[2]s.>: %[3]w",
				f.cfg.Stream, f.cfg.Durable, denial))
		case unanswered+1 < unansweredLimit:
			unanswered++
		default:
			_ = f.acks.Set(fmt.Errorf("the server does not confirm acks, so tasks may come again and again: %w", err))
		}
		return every
	})
}

// denied returns the connection's last error, if it is that a subject with this
// prefix is not permitted. It may be an old one, so it only explains a failure.
func denied(conn *nats.Conn, prefix string) error {
	err := conn.LastError()
	if errors.Is(err, nats.ErrPermissionViolation) && strings.Contains(err.Error(), `"`+prefix) {
		return err
	}
	return nil
}

// IsInbox reports whether a subject is one at which a client of this deployment waits for a reply.
func IsInbox(conn *nats.Conn, subject string) bool {
	custom := conn.Opts.InboxPrefix
	return strings.HasPrefix(subject, nats.InboxPrefix) || custom != "" && strings.HasPrefix(subject, custom+".")
}
