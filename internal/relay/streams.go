package relay

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel/internal/broker"
	"github.com/semel/semel/internal/message"
	"github.com/semel/semel/internal/message/subject"
	"github.com/semel/semel/internal/schema"
)

// A search may start from any earlier position of a stream. An old one only makes
// for a longer search, and for less chance of proof.
const (
	positionFresh  = 250 * time.Millisecond
	positionUsable = time.Minute
)

const (
	// skipSilentFor is how long a stream that did not answer is not asked again.
	skipSilentFor = time.Second
	// maxRoutes is room for the subjects of all batches in flight, twice over.
	maxRoutes = 2 * maxBatches * batchSize
)

// destination is the stream that a message is expected to land in.
type destination struct {
	message.StreamPosition
	// handle is nil for a stream that this account can publish to and cannot see.
	handle jetstream.Stream
	// fence is the stream's timeout for a staged batch, or 0 if it is not fenced.
	fence time.Duration
	read  time.Time
}

func (d destination) fenced() bool { return d.fence > 0 }

func (d destination) dropsUnheard() bool {
	return d.handle != nil && d.handle.CachedInfo().Config.Retention == jetstream.InterestPolicy
}

func (d destination) lists(subj string) bool {
	return d.handle != nil && subject.AnyCovers(d.handle.CachedInfo().Config.Subjects, subj)
}

// streams remembers which stream takes which subjects, and where it stood.
type streams struct {
	logger *slog.Logger

	mu    sync.Mutex
	known []destination
	// routes has the subjects that a stream has answered for against the prediction.
	routes map[string]string
	// silent has the streams that did not answer lately, and when.
	silent map[string]time.Time
	// unfenced has the streams whose fence cannot work, and has been warned of.
	unfenced map[string]bool
}

// cached returns a subject's destination, if that was read within maxAge.
func (s *streams) cached(subj string, maxAge time.Duration) (destination, bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	routedTo, routed := s.routes[subj]
	for _, d := range s.known {
		takes := d.Stream == routedTo
		if !routed {
			takes = d.lists(subj)
		}
		if takes && time.Since(d.read) < maxAge {
			return d, true
		}
	}
	return destination{}, false
}

func (s *streams) forget(stream string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.known = slices.DeleteFunc(s.known, func(d destination) bool { return d.Stream == stream })
}

// route records that a stream has answered for a subject.
func (s *streams) route(subj, stream string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.routes) >= maxRoutes {
		clear(s.routes) // Those still in use are learnt again.
	}
	s.routes[subj] = stream
}

func (s *streams) forgetRoute(subj string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.routes, subj)
}

// find returns a subject's destination, with a fresh position.
func (s *streams) find(ctx context.Context, js jetstream.JetStream, subj string) (destination, *problem) {
	return s.findBy(ctx, js, subj, positionFresh, js.Stream)
}

var errSilent = errors.New("it did not answer a moment ago, so it may have no leader")

// findUnlessSilent is find for a batch, whose subjects share the time. A stream with
// no leader uses it all up, so the next batch passes that stream by. A position that
// was fresh as the batch began stays so: with a distant broker, each stream's would
// otherwise go stale while the next was asked about.
func (s *streams) findUnlessSilent(ctx context.Context, js jetstream.JetStream, subj string, readSince time.Time) (destination, *problem) {
	return s.findBy(ctx, js, subj, time.Since(readSince), func(ctx context.Context, name string) (jetstream.Stream, error) {
		s.mu.Lock()
		maps.DeleteFunc(s.silent, func(_ string, at time.Time) bool { return time.Since(at) > skipSilentFor })
		_, silent := s.silent[name]
		s.mu.Unlock()
		if silent {
			return nil, fmt.Errorf("stream %s: %w", name, errSilent)
		}
		stream, err := js.Stream(ctx, name)
		if err != nil && !errors.Is(err, jetstream.ErrStreamNotFound) {
			s.mu.Lock()
			defer s.mu.Unlock()
			s.silent[name] = time.Now()
		}
		return stream, err
	})
}

func (s *streams) findBy(ctx context.Context, js jetstream.JetStream, subj string, maxAge time.Duration,
	open func(context.Context, string) (jetstream.Stream, error),
) (destination, *problem) {
	if d, ok := s.cached(subj, maxAge); ok {
		return d, nil
	}
	if ctx.Err() != nil { // Another subject has used up the time.
		if d, ok := s.cached(subj, positionUsable); ok {
			return d, nil
		}
		return destination{}, &problem{err: ctx.Err()}
	}
	s.mu.Lock()
	name, routed := s.routes[subj]
	s.mu.Unlock()
	var err error
	if !routed {
		name, err = js.StreamNameBySubject(ctx, subj)
	}
	var stream jetstream.Stream
	if err == nil {
		stream, err = open(ctx, name)
	}
	notFound := errors.Is(err, jetstream.ErrStreamNotFound)
	d := destination{StreamPosition: message.StreamPosition{Stream: name}, read: time.Now()}
	var p *problem
	switch {
	case notFound && routed: // It belongs to another account or domain.
	case notFound:
		p = &problem{reason: schema.ReasonNoStream, err: fmt.Errorf("no stream takes the subject %s", subj)}
	case err != nil:
		p = noAnswer(js, fmt.Errorf("find the stream for %s: %w", subj, err))
	case stream.CachedInfo().Config.NoAck:
		p = &problem{reason: schema.ReasonRefused, err: fmt.Errorf("stream %s has NoAck set, so it would never confirm a message", name)}
	default:
		d.StreamPosition, d.handle, d.fence = positionOf(stream.CachedInfo()), stream, s.fenceOf(&stream.CachedInfo().Config)
	}
	if p != nil {
		s.forget(name)
		return destination{}, p
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.known = slices.DeleteFunc(s.known, func(old destination) bool {
		lostTheSubject := !routed && old.lists(subj)
		return old.Stream == name || lostTheSubject
	})
	s.known = append(s.known, d)
	return d, nil
}

func positionOf(info *jetstream.StreamInfo) message.StreamPosition {
	created := info.Created.UnixNano()
	position := message.StreamPosition{Stream: info.Config.Name, Created: created, Sequence: info.State.LastSeq, Time: created}
	if info.State.LastSeq > 0 && info.State.LastTime.After(time.Unix(0, 0)) {
		position.Time = info.State.LastTime.UnixNano()
	}
	return position
}

func (s *streams) fenceOf(config *jetstream.StreamConfig) time.Duration {
	fence, err := broker.Fence(config)
	s.mu.Lock()
	defer s.mu.Unlock()
	if err != nil && !s.unfenced[config.Name] {
		s.unfenced[config.Name] = true
		s.logger.Warn("semel: a stream asks for a fence that cannot work, so it is published to without one", "stream", config.Name, "error", err)
	}
	return fence
}
