package queue

import (
	"bytes"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/semel/semel/internal/task"
)

// Route is a handler and the subjects that it takes.
type Route struct {
	Pattern string
	Handler *task.Handler
	// Fingerprint is canon.Fingerprint, by the handler's options.
	Fingerprint func(subject string, payload []byte) ([]byte, error)
	// Size is the most tasks in one of its batches.
	Size int
	// Pipelines, if set, is how many of its batches may run at once. Their tasks share no
	// transaction, so they may be of any scopes.
	Pipelines int
	// PerScope is the cap on one scope's tasks, or 0.
	PerScope int
}

// Patterns lists the subjects of routes.
func Patterns(routes []*Route) []string {
	patterns := make([]string, len(routes))
	for i, r := range routes {
		patterns[i] = r.Pattern
	}
	return patterns
}

// Delivery is a task in a worker, from when it is pulled or taken until it is settled.
type Delivery struct {
	task.Arrival
	Route *Route
	// Msg is the message to ack for it. It is nil if the task comes from Postgres.
	Msg *nats.Msg

	// incoming is its place, while it waits to be copied to the queue. A refused task has none.
	incoming *incomingTask
	// stretch is set if it comes from the queue.
	stretch *stretch
	// load counts it and its followers, which have waited for a lane since then.
	load  load
	since time.Time
}

// loadOf counts a message's subject and headers too, which may outweigh its payload.
func loadOf(d *Delivery) load {
	bytes := len(d.Message.Subject) + len(d.Message.Payload)
	for name, values := range d.Message.Header {
		for _, value := range values {
			bytes += len(name) + len(value)
		}
	}
	return load{tasks: 1, bytes: bytes}
}

// withFollowers is d and the tasks that must come after it in its batch.
func (d *Delivery) withFollowers() []*Delivery {
	if d.stretch != nil {
		return d.stretch.tasks
	}
	return []*Delivery{d}
}

// canFollow reports whether d may be in the batch that first begins.
func (d *Delivery) canFollow(first *Delivery) bool {
	return d.Route == first.Route && d.Route.Size > 1 && !d.Alone() && !first.Alone()
}

func (d *Delivery) sharesClaimWith(other *Delivery) bool {
	sameTask := keyOf(d) == keyOf(other) && d.Identity.Hop == other.Identity.Hop
	return sameTask && bytes.Equal(d.Fingerprint, other.Fingerprint) && d.isPlain() && other.isPlain()
}

// isPlain reports whether a task comes straight from the broker, with no past.
func (d *Delivery) isPlain() bool { return d.stretch == nil && !d.Alone() }
