package broker

import (
	"context"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel/internal/schema"
)

// Walk reads a stream's messages on some subjects in order, with a question for each. It needs no
// consumer, and so no permission beyond a worker's usual ones. After an error it can go on.
type Walk struct {
	js     jetstream.JetStream
	stream string
	from   uint64
	// heads has the next message of each filter that has one, or nil if that is yet to be asked for.
	heads map[string]*Stored
}

// NewWalk starts at a sequence. The filters may overlap.
func NewWalk(js jetstream.JetStream, stream string, filters []string, from uint64) *Walk {
	w := &Walk{js: js, stream: stream, from: from, heads: map[string]*Stored{}}
	for _, filter := range filters {
		w.heads[filter] = nil
	}
	return w
}

// Next returns nil at the end.
func (w *Walk) Next(ctx context.Context) (*schema.Message, error) {
	var first *Stored
	for filter, head := range w.heads {
		if head == nil || head.Sequence < w.from {
			var err error
			if head, err = Next(ctx, w.js, w.stream, w.from, filter); err != nil {
				return nil, err
			}
		}
		if head == nil {
			delete(w.heads, filter)
			continue
		}
		w.heads[filter] = head
		if first == nil || head.Sequence < first.Sequence {
			first = head
		}
	}
	if first == nil {
		return nil, nil
	}
	w.from = first.Sequence + 1
	return &first.Message, nil
}
