package relay

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel/internal/store"
	"github.com/semel/semel/internal/subject"
)

// Any earlier position of a stream is a valid floor. An old one only makes for
// a longer search, and for less chance of proof.
const (
	floorFresh  = 250 * time.Millisecond
	floorUsable = time.Minute
)

// shunFor is how long a stream that did not answer is not asked again.
const shunFor = time.Second

// streams remembers which stream takes which subjects, and where it stood.
type streams struct {
	mu    sync.Mutex
	known []knownStream
	// silent has the streams that did not answer lately, and when.
	silent map[string]time.Time
}

type knownStream struct {
	subjects []string
	floor    store.Floor
	read     time.Time
}

// problem is why a message was not stored. It has no reason if NATS as a whole
// is away, or the relay ran out of time.
type problem struct {
	reason store.Reason
	err    error
}

// cached returns the floor for a subject, if one was read within maxAge.
func (s *streams) cached(subj string, maxAge time.Duration) (store.Floor, bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, k := range s.known {
		if subject.AnyCovers(k.subjects, subj) && time.Since(k.read) < maxAge {
			return k.floor, true
		}
	}
	return store.Floor{}, false
}

func (s *streams) forget(stream string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.known = slices.DeleteFunc(s.known, func(k knownStream) bool { return k.floor.Stream == stream })
}

// find returns a fresh floor of the stream that takes a subject.
func (s *streams) find(ctx context.Context, js jetstream.JetStream, subj string) (store.Floor, *problem) {
	return s.findBy(ctx, js, subj, js.Stream)
}

var errSilent = errors.New("it did not answer a moment ago, so it may have no leader")

// findOrShun is find for a batch, whose subjects share the time. A stream with
// no leader uses it all up, so the next batch passes that stream by.
func (s *streams) findOrShun(ctx context.Context, js jetstream.JetStream, subj string) (store.Floor, *problem) {
	return s.findBy(ctx, js, subj, func(ctx context.Context, name string) (jetstream.Stream, error) {
		s.mu.Lock()
		maps.DeleteFunc(s.silent, func(_ string, at time.Time) bool { return time.Since(at) > shunFor })
		_, shunned := s.silent[name]
		s.mu.Unlock()
		if shunned {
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

func (s *streams) findBy(ctx context.Context, js jetstream.JetStream, subj string,
	open func(context.Context, string) (jetstream.Stream, error),
) (store.Floor, *problem) {
	if floor, ok := s.cached(subj, floorFresh); ok {
		return floor, nil
	}
	if ctx.Err() != nil { // Another subject has used up the time.
		if floor, ok := s.cached(subj, floorUsable); ok {
			return floor, nil
		}
		return store.Floor{}, &problem{err: ctx.Err()}
	}
	name, err := js.StreamNameBySubject(ctx, subj)
	var stream jetstream.Stream
	if err == nil {
		stream, err = open(ctx, name)
	}
	if err != nil {
		s.forget(name)
		if errors.Is(err, jetstream.ErrStreamNotFound) {
			return store.Floor{}, &problem{store.ReasonNoStream, fmt.Errorf("no stream takes the subject %s", subj)}
		}
		return store.Floor{}, noAnswer(js, fmt.Errorf("find the stream for %s: %w", subj, err))
	}
	info := stream.CachedInfo()
	if info.Config.NoAck {
		s.forget(name)
		return store.Floor{}, &problem{store.ReasonRefused, fmt.Errorf("stream %s has NoAck set, so it would never confirm a message", name)}
	}
	floor := store.Floor{Stream: name, Created: info.Created.UnixNano(), Sequence: info.State.LastSeq, Time: info.Created.UnixNano()}
	if info.State.LastSeq > 0 && info.State.LastTime.After(time.Unix(0, 0)) {
		floor.Time = info.State.LastTime.UnixNano()
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.known = slices.DeleteFunc(s.known, func(k knownStream) bool { return k.floor.Stream == name || subject.AnyCovers(k.subjects, subj) })
	s.known = append(s.known, knownStream{subjects: info.Config.Subjects, floor: floor, read: time.Now()})
	return floor, nil
}

func noAnswer(js jetstream.JetStream, err error) *problem {
	if !js.Conn().IsConnected() {
		return &problem{err: err}
	}
	return &problem{store.ReasonNoAnswer, err}
}
