package relay

import (
	"context"
	"errors"
	"fmt"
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

// streams remembers which stream takes which subjects, and where it stood.
type streams struct {
	mu    sync.Mutex
	known []knownStream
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
		stream, err = js.Stream(ctx, name)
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
