// Package progress stores the events by which a long task shows its work, and reads them
// for those who follow it.
//
// A run builds its streams in memory, from nothing. A flush compares them with what is
// stored, and appends the difference to the key's log. So a rerun that writes the same
// events stores none. Readers go through the log in order.
package progress

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/kit/text"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
	"github.com/semel/semel/internal/telemetry"
)

// The limits on one event, and on one task.
const (
	maxEventBytes = 64 << 10
	maxEvents     = 100_000
	maxBytes      = 16 << 20
	maxStreams    = 1000
)

var (
	// ErrFull marks an event that is past a limit.
	ErrFull = errors.New("the limit on progress is reached")

	errClosed = semel.Permanent(errors.New("semel: progress is refused once the handler has opened its Tx or has returned; write it before"))
)

// logID is the id of a key's log.
func logID(scope, key string) pg.ID { return pg.HashID("semel/progress/v1", scope, key) }

// Store is where the writers of one consumer meet.
type Store struct {
	DB        *pg.DB
	Telemetry *telemetry.Telemetry
	Logger    *slog.Logger
	// Borrow waits for a share of the pool, and bounds one round trip.
	Borrow func(context.Context) (context.Context, context.CancelFunc)
	// LeaseLength is how far a flush extends its task's lease.
	LeaseLength time.Duration

	flushes pg.Gatherer[*flush]
}

// Task is the one whose run a [Writer] serves.
type Task struct {
	Identity semel.Identity
	Lease    schema.Lease
	// New is set if the task has not run before.
	New bool
	// LoseLease stops the run, and Stopped reports that something has.
	LoseLease func()
	Stopped   func() bool
}

// Writer has the progress of one run. It is safe for concurrent use. That of a run which can
// have no progress is nil, and all its methods but Write do nothing.
type Writer struct {
	store *Store
	task  Task

	// flushing is held for each round trip, and guards stored. It comes before mu.
	flushing sync.Mutex
	stored   storedLog

	mu      sync.Mutex
	streams map[string]*stream
	// events and bytes count what the streams hold, and serial all that was ever added.
	events, bytes, serial int
	steps                 steps
	// closed is set once the run may write no more, and lost once it may store no more.
	closed, lost bool
	// timer is set while a flush is due, which is not before notBefore.
	timer     *time.Timer
	notBefore time.Time
}

// stream is the events that the run has given under one name.
type stream struct {
	entries []*entry
	// shownAs is its name for readers, and agreed is how many entries are known to be stored under that.
	shownAs string
	agreed  int
}

type entry struct {
	name      string
	value     []byte
	serial    int
	withdrawn bool
}

// NewWriter starts a run. It costs nothing more until the run writes.
func (s *Store) NewWriter(task Task) *Writer {
	return &Writer{store: s, task: task, steps: steps{known: task.New}}
}

// Write adds an event, whose value must be compact JSON.
func (w *Writer) Write(ctx context.Context, name string, value []byte) error {
	if err := text.CheckName("the name of a stream of progress", name); err != nil {
		return semel.Permanent(err)
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.closed {
		return errClosed
	}
	if excess := w.excess(name, value); excess != "" {
		w.store.Telemetry.CountProgress(ctx, "refused", 1)
		return semel.Permanent(fmt.Errorf("semel: stream %q of key %q: %w: %s", name, w.task.Identity.Key, ErrFull, excess))
	}
	w.add(w.stepOf(ctx), name, value)
	return nil
}

func (w *Writer) excess(name string, value []byte) string {
	switch {
	case len(value) > maxEventBytes:
		return fmt.Sprintf("the event has %d bytes, and may have %d", len(value), maxEventBytes)
	case w.events >= maxEvents:
		return fmt.Sprintf("a task may have %d events", maxEvents)
	case w.bytes+len(name)+len(value) > maxBytes:
		return fmt.Sprintf("a task's events may have %d bytes in all", maxBytes)
	case w.streams[name] == nil && len(w.streams) >= maxStreams:
		return fmt.Sprintf("a task may have %d streams", maxStreams)
	}
	return ""
}

// add appends an event to its stream, and to the steps that it is inside.
func (w *Writer) add(inside *Step, name string, value []byte) {
	if w.streams == nil {
		w.streams = map[string]*stream{}
	}
	s := w.streams[name]
	if s == nil {
		s = new(stream)
		w.streams[name] = s
	}
	w.serial++
	w.events++
	w.bytes += len(name) + len(value)
	e := &entry{name: name, value: value, serial: w.serial}
	s.entries = append(s.entries, e)
	for step := inside; step != nil; step = step.outer {
		step.note(e)
	}
	w.flushSoon()
}
