// Package history keeps a deploy from running again what has run under another consumer's name.
//
// A worker with a new name, or with a handler for a new subject, finds messages in its stream
// that are older than that deploy. If another consumer has taken them, Semel cannot tell a
// second reader from a consumer or a handler that has moved. So it refuses or holds, unless
// it has been told which.
package history

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel/internal/broker"
	"github.com/semel/semel/internal/message/subject"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// Start is one start of a worker. Call Check, enrol the consumer, call Resume, and bind the feed.
type Start struct {
	DB        *pg.DB
	JetStream jetstream.JetStream
	Feed      *broker.Feed
	schema.Consumer
	Handled []string
	// Package consumer documents these.
	FormerName string
	Alongside  []string
	// Bounded bounds one round trip to Postgres.
	Bounded func(context.Context) (context.Context, context.CancelFunc)

	// Began is when the worker began to start.
	Began time.Time

	durable broker.Survey
	// began is that by Postgres's clock.
	began time.Time
	// isNew is set if the consumer has no past.
	isNew bool
}

// Refusal is an error that waiting will not mend.
type Refusal struct{ error }

func refuse(format string, args ...any) error { return Refusal{fmt.Errorf(format, args...)} }

// record is a consumer as Postgres has it.
type record struct {
	Name, Stream, Durable string
	// Filter is nil if its worker has never started, or only in a release that did not record it.
	Filter, Alongside []string
	RenamedTo         string
	Renamed           bool
	// Worked is a time after which no message that it has taken was stored, or zero.
	Worked time.Time
	// Started is its first start, or zero if that is long ago.
	Started time.Time
	// AdoptedAt is a time of its stream, in nanoseconds, if Semel did not create its durable. Otherwise it is 0.
	AdoptedAt int64
	routes    routes
}

// routes has the patterns for which a consumer has had handlers, and since when.
type routes map[string]time.Time

// always is the time of the handlers that a consumer began with.
var always = time.Unix(0, 0)

// since is when the consumer first had a handler for a subject, or zero.
func (r routes) since(s string) (first time.Time) {
	for pattern, added := range r {
		if subject.Covers(pattern, s) && (first.IsZero() || added.Before(first)) {
			first = added
		}
	}
	return first
}

// Check refuses a name that must not start, and carries out a rename. It writes nothing for a name that it refuses.
func (s *Start) Check(ctx context.Context, durable broker.Survey) error {
	s.durable = durable
	all, err := s.read(ctx)
	if err != nil {
		return err
	}
	self, former := all[s.Name], all[s.FormerName]
	switch {
	case self.RenamedTo != "" && self.RenamedTo != s.FormerName:
		return refuse("it has been renamed to %[1]q, and would run that consumer's tasks again; to go back to this name, set Config.FormerName to %[1]q", self.RenamedTo)
	case !durable.Exists && (s.wasAdopted(self) || s.wasAdopted(former)):
		return refuse("durable %s does not exist, and Semel did not create the last one; a new one would start over, with tasks that "+
			"ran before Semel kept their keys. Create it yourself, starting at the first message that was not handled", s.Durable)
	case former.Name != "" && (former.RenamedTo != s.Name || !former.Renamed):
		return s.succeed(ctx, former)
	case self.Filter != nil || !self.Worked.IsZero() || durable.Ours:
		return nil
	}
	s.isNew = true
	others, err := s.others(ctx, all)
	if err != nil {
		return err
	}
	return s.refuseTakenHistory(ctx, others)
}

// wasAdopted reports whether a consumer has read this very stream through a durable that Semel did not create.
func (s *Start) wasAdopted(r record) bool {
	return r.Stream == s.Stream && r.AdoptedAt != 0 && s.durable.StreamBegan.UnixNano() <= r.AdoptedAt
}

// refuseTakenHistory counts only what there was when this worker began to start, so that
// consumers which start together do not race.
func (s *Start) refuseTakenHistory(ctx context.Context, others []record) error {
	var takers []string
	for _, other := range others {
		if other.Started.After(s.began) {
			continue
		}
		handled := slices.Collect(maps.Keys(other.routes))
		shared := subject.Intersect(subject.Intersect(s.Handled, s.durable.Filter), subject.Intersect(handled, other.Filter))
		first, err := broker.NewWalk(s.JetStream, s.Stream, shared, s.durable.From).Next(ctx)
		if err != nil {
			return fmt.Errorf("look in stream %s for what consumer %s has taken: %w", s.Stream, other.Name, err)
		}
		if first != nil && !first.StoredAt.After(other.Worked) && first.StoredAt.Before(s.began) {
			takers = append(takers, other.Name)
		}
	}
	if len(takers) == 0 {
		return nil
	}
	return refuse("its name is new, and it would run again the tasks in stream %s that %q took. "+
		"If it is a second consumer of those tasks, set Config.Alongside to %#[2]v, and it runs them all. "+
		"If it is a renamed one, set Config.FormerName to the old name, and it goes on from there", s.Stream, takers)
}

// others lists the consumers that have taken messages of the stream, and that this one is not meant to share them with.
func (s *Start) others(ctx context.Context, all map[string]record) (others []record, err error) {
	for _, other := range all {
		meant := slices.Contains(s.Alongside, other.Name) || slices.Contains(other.Alongside, s.Name)
		if other.Name == s.Name || other.Stream != s.Stream || other.Worked.IsZero() || meant {
			continue
		}
		if other.Filter == nil {
			other.Filter, other.routes = s.filterOf(ctx, other), routes{">": always}
		}
		others = append(others, other)
	}
	slices.SortFunc(others, func(a, b record) int { return a.Worked.Compare(b.Worked) })
	return others, ctx.Err()
}

// filterOf is for a consumer that last ran under an earlier release. If the broker does not say, it may have taken anything.
func (s *Start) filterOf(ctx context.Context, other record) []string {
	ctx, cancel := context.WithTimeout(ctx, broker.APIWait)
	defer cancel()
	durable, err := s.JetStream.Consumer(ctx, other.Stream, other.Durable)
	if err != nil {
		return []string{">"}
	}
	return broker.Filter(&durable.CachedInfo().Config)
}

// Resume tells the feed which messages its durable may have passed over, and returns which of those are another's.
func (s *Start) Resume(ctx context.Context) (*Taken, error) {
	original := slices.DeleteFunc(slices.Clone(s.Handled), func(pattern string) bool { return !subject.AnyCovers(s.durable.Filter, pattern) })
	if err := s.settle(ctx, original); err != nil {
		return nil, err
	}
	all, err := s.read(ctx)
	if err != nil {
		return nil, err
	}
	s.Feed.Resume(all[s.Name].Filter, s.recordFilter)
	taken := &Taken{routes: all[s.Name].routes}
	for _, added := range taken.routes {
		if added.After(taken.before) {
			taken.before = added
		}
	}
	if taken.before.After(always) {
		taken.others, err = s.others(ctx, all)
	}
	return taken, err
}

// Taken knows the messages that another consumer took before this one had a handler for them.
type Taken struct {
	routes routes
	// before is when the newest handler was added.
	before time.Time
	others []record
}

// By names that consumer, or is empty.
func (t *Taken) By(m *schema.Message) string {
	if len(t.others) == 0 || m.StoredAt.After(t.before) {
		return ""
	}
	ours := t.routes.since(m.Subject)
	for _, other := range t.others {
		theirs := other.routes.since(m.Subject)
		wasFirst := !theirs.IsZero() && theirs.Before(ours) && subject.AnyCovers(other.Filter, m.Subject)
		if wasFirst && m.StoredAt.Before(ours) && !m.StoredAt.After(other.Worked) {
			return other.Name
		}
	}
	return ""
}

// Refused reports whether err is a [Refusal].
func Refused(err error) bool { return errors.As(err, new(Refusal)) }
