package schedule

import (
	"github.com/semel/semel/internal/schema"
)

// previous is what Postgres shows of a schedule's last tick.
type previous struct {
	// state and reason are those of its task, if that is parked or leased and not dead.
	state  schema.State
	reason schema.Reason
	queued bool
	// unsent is set while it is in the outbox, and stuck says why if the relay has failed.
	unsent bool
	stuck  schema.Reason
	// ended is set if a consumer has finished it, has it as dead, or has acked all up to it.
	ended bool
	// unread is set if a consumer takes its subject, and has neither ended nor acked it.
	// unreadByLive is set if such a consumer has a worker.
	unread, unreadByLive bool
}

// unfinished reports whether the next tick has to wait. Once one consumer has ended the
// last, another that has no worker is not waited for: it may have been retired.
func (p *previous) unfinished() bool {
	switch {
	case p.state != "" || p.queued || p.unreadByLive:
		return true
	case p.ended:
		return false
	}
	return p.unsent || p.unread
}

// inStream reports whether only the broker can tell more. The message may be lost, or its
// key may have been purged.
func (p *previous) inStream() bool { return p.unread && !p.unsent && p.state == "" && !p.queued }
