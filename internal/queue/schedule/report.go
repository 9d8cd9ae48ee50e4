package schedule

import (
	"time"

	"github.com/semel/semel/internal/schema"
)

// Trouble is why a schedule's ticks do not become finished tasks.
type Trouble string

// The troubles.
const (
	Held       Trouble = "held"        // the next tick is due, and the last is held
	Unsent     Trouble = "unsent"      // the last tick is stuck in the outbox
	NoHandler  Trouble = "no_handler"  // its consumer has no handler for the last tick
	NoConsumer Trouble = "no_consumer" // no consumer of this schema takes the subject
	NoWorker   Trouble = "no_worker"   // the next tick is late, for want of a worker
	Behind     Trouble = "behind"      // the next tick is late, and the last has not ended
	Unreadable Trouble = "unreadable"  // a worker could not make the next tick
)

// Troubles lists them all.
var Troubles = []Trouble{Held, Unsent, NoHandler, NoConsumer, NoWorker, Behind, Unreadable}

// lateAfter outlasts a restart of the workers.
const lateAfter = time.Minute

// Standing is a schedule as operators see it.
type Standing struct {
	Schedule
	// Due is set once the next tick's time has come, and Late is how long ago that was.
	Due  bool
	Late time.Duration
	// Waits is set while the last tick would keep the next from being sent.
	Waits bool
	// Trouble is empty if there is none. Cause is the reason or the error behind it.
	Trouble Trouble
	Cause   string
}

// signs is what a trouble is told from.
type signs struct {
	previous
	error string
	// taken is set if a consumer takes the subject, and unattended if no worker has looked for long.
	taken, unattended bool
}

func (s *Standing) diagnose(f *signs) (Trouble, string) {
	waits, late := s.Waits, s.Late > lateAfter
	switch {
	case f.error != "":
		return Unreadable, f.error
	case f.stuck != "":
		return Unsent, string(f.stuck)
	case f.reason == schema.ReasonNoHandler:
		return NoHandler, ""
	case waits && s.Due && f.state == schema.Held:
		return Held, string(f.reason)
	case late && (f.unattended || waits && f.inStream() && !f.unreadByLive):
		return NoWorker, ""
	case late && waits && f.unsent:
		return Unsent, ""
	case late && waits:
		return Behind, string(f.state)
	case !f.taken && !f.ended:
		return NoConsumer, ""
	}
	return "", ""
}
