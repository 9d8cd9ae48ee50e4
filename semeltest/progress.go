package semeltest

import (
	"bytes"
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/internal/kit/probe"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/progress"
)

// Progress returns the events of one of a task's streams, decoded from JSON, as a reader has them
// who has followed the task through any crashes. For a scope, use tasks.Client.Follow with [Env.Pool].
func Progress[Event any](e *Env, key, stream string) []Event {
	e.t.Helper()
	e.readProgress()
	var events []Event
	for _, value := range e.readers[address{Key: key}].streams[stream] {
		var event Event
		e.must("decode an event of "+stream, json.Unmarshal(value, &event))
		events = append(events, event)
	}
	return events
}

type address struct{ Scope, Key string }

type reader struct {
	*progress.Reader
	streams progress.Streams
}

// readProgress lets the reader of each key catch up.
func (e *Env) readProgress() {
	e.t.Helper()
	ctx, cancel := e.bounded()
	defer cancel()
	db, err := pg.New(e.Pool, "")
	e.must("read progress", err)
	for _, a := range collect(e, pgx.RowToStructByPos[address], `SELECT scope, key FROM semel.progress_logs`) {
		if e.readers == nil {
			e.readers = map[address]reader{}
		}
		if _, known := e.readers[a]; !known {
			e.readers[a] = reader{progress.NewHub(db).NewReader(a.Scope, a.Key, progress.Cursor{}), progress.Streams{}}
		}
	}
	for _, r := range e.readers {
		e.must("read progress", r.CatchUp(ctx, r.streams))
	}
}

// shownProgress has a line for each stream. It names no key, since those may differ from round to round.
func (e *Env) shownProgress() (lines []string) {
	e.t.Helper()
	e.readProgress()
	for _, r := range e.readers {
		for name, values := range r.streams {
			if len(values) > 0 {
				lines = append(lines, fmt.Sprintf("%s: %s", name, bytes.Join(values, []byte(" "))))
			}
		}
	}
	slices.Sort(lines)
	return lines
}

// progressCheck compares the progress of each round of a drill with that of the first.
type progressCheck struct {
	rounds, parked int
	first          []string
	// varies is set if the second round, which has no crash either, has shown other progress.
	varies bool
}

func (c *progressCheck) check(e *Env) error {
	e.t.Helper()
	shown, parked := e.shownProgress(), len(e.Parked())
	switch c.rounds++; {
	case c.rounds == 1:
		c.first, c.parked = shown, parked
	case slices.Equal(shown, c.first):
	case e.crash == nil && !e.reruns:
		c.varies = true
		e.t.Logf("semeltest: progress differs between rounds with no crash, so it is not compared")
	case !c.varies && parked == c.parked && e.FailedCall() == "" && !e.crash.losesAnAnswer():
		return fmt.Errorf("a reader ends with other progress than in the first round; inside a memo or an effect, write with the context that it is given"+
			"\n  got  %.1000s\n  want %.1000s", strings.Join(shown, "; "), strings.Join(c.first, "; "))
	}
	return nil
}

// losesAnAnswer reports a crash after which a model or a provider is asked again, and may say something else.
func (w *tripwire) losesAnAnswer() bool {
	return w != nil && (w.target.step == probe.BeforeMemo || w.target.step == probe.AfterCall)
}
