package main

import (
	"context"
	"fmt"
	"io"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"
)

// The bounds count from a fault's healing. They leave out the time for which
// another fault has taken a server away from all workers.
const (
	// By resumeBound each watched table has a new row, and each stream of events a
	// new event. If the fault cut one worker off, that worker wrote the rows.
	resumeBound = 45 * time.Second
	// By catchUpBound all tasks that were sent before the healing have their rows and events.
	catchUpBound = 90 * time.Second
)

var watchedTables = []string{"postings", "orders", "trips", "notices", "agents"}

// stampTables makes each row say who wrote it, and when.
func stampTables() string {
	var sql strings.Builder
	for _, table := range watchedTables {
		fmt.Fprintf(&sql, `ALTER TABLE %[1]s ADD written_by text DEFAULT current_setting('application_name'),
			ADD written_at timestamptz DEFAULT clock_timestamp();
			CREATE INDEX ON %[1]s (written_at);`, table)
	}
	return sql.String()
}

// span is a stretch of time.
type span struct{ from, to time.Time }

func (s span) has(t time.Time) bool { return !t.Before(s.from) && !t.After(s.to) }

func (s span) overlaps(other span) bool { return s.has(other.from) || other.has(s.from) }

// healing is the end of a fault.
type healing struct {
	fault *fault
	at    time.Time
	// writer is a LIKE pattern for the names of the workers that must resume.
	writer string
	// The planned tasks below tasks had been released, and those of top-ups below topUps.
	tasks, topUps int

	resumed  time.Time
	caughtUp trace
}

// trace is a row or an event that a task has left.
type trace struct {
	at      time.Time
	task    int
	isEvent bool
}

func (t trace) String() string {
	if t.isEvent {
		return fmt.Sprintf("the event of task %d", t.task)
	}
	return fmt.Sprintf("the row of task %d", t.task)
}

func laterTrace(a, b trace) trace {
	if a.at.After(b.at) {
		return a
	}
	return b
}

// history is when faults ended, and when servers were away.
type history struct {
	mu       sync.Mutex
	healings []healing
	outages  []span
}

// noteHealing also releases a task of every mode, so that there is work to resume
// with. w is the worker that was cut off, or nil.
func (r *rig) noteHealing(f *fault, w *worker) time.Time {
	h := healing{fault: f, at: time.Now(), writer: "%"}
	h.tasks, h.topUps = int(r.feed.released.Load()), r.feed.topUp()
	if w != nil {
		h.writer = w.name
	}
	f.healed = true
	r.history.mu.Lock()
	defer r.history.mu.Unlock()
	r.history.healings = append(r.history.healings, h)
	return h.at
}

// noteOutage is called as a server is taken away, and its result as it is back.
func (r *rig) noteOutage() (ended func()) {
	from := time.Now()
	return func() {
		r.history.mu.Lock()
		defer r.history.mu.Unlock()
		r.history.outages = append(r.history.outages, span{from, time.Now()})
	}
}

// uptime is how much of a span lies outside all outages, which may overlap.
func uptime(s span, outages []span) (up time.Duration) {
	at := s.from
	for _, outage := range slices.SortedFunc(slices.Values(outages), func(a, b span) int { return a.from.Compare(b.from) }) {
		if outage.from.After(s.to) {
			break
		}
		up += max(outage.from.Sub(at), 0)
		at = later(at, outage.to)
	}
	return up + max(s.to.Sub(at), 0)
}

func later(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}

// firstRows is when the last of the watched tables got its first row from a writer after
// a time. It is zero if one has got none.
func (r *rig) firstRows(ctx context.Context, writer string, after time.Time) (all time.Time, err error) {
	for _, table := range watchedTables {
		var first *time.Time
		query := `SELECT min(written_at) FROM ` + table + ` WHERE written_at > $1 AND written_by LIKE $2`
		if err := r.control.QueryRow(ctx, query, after, writer).Scan(&first); err != nil || first == nil {
			return time.Time{}, err
		}
		all = later(all, *first)
	}
	return all, nil
}

func (r *rig) awaitRowsBy(ctx context.Context, f *fault, writer string, after time.Time) error {
	return r.underLoad(ctx, f, fmt.Sprintf("%s to write to each of %v", writer, watchedTables), func(ctx context.Context) (bool, error) {
		at, err := r.firstRows(ctx, writer, after)
		return !at.IsZero(), err
	})
}

// recoveries is what the tables and streams show of the time after each healing.
type recoveries struct {
	healings []healing
	outages  []span
}

func (r *rig) gatherRecoveries(ctx context.Context, seen *evidence) (recoveries, error) {
	found := recoveries{healings: r.history.healings, outages: r.history.outages}
	last, err := r.lastTraces(ctx, seen)
	if err != nil {
		return found, err
	}
	for i := range found.healings {
		h := &found.healings[i]
		h.caughtUp = laterTrace(last[max(h.tasks-1, 0)], last[h.topUps-1])
		if h.resumed, err = r.firstRows(ctx, h.writer, h.at); err != nil {
			return found, err
		}
		for _, events := range [][]arrival{seen.arrivals[usualSubject], seen.arrivals[briefSubject]} {
			next, _ := slices.BinarySearchFunc(events, h.at, func(a arrival, t time.Time) int { return a.stored.Compare(t) })
			if next == len(events) || h.resumed.IsZero() {
				h.resumed = time.Time{}
				break
			}
			h.resumed = later(h.resumed, events[next].stored)
		}
	}
	return found, nil
}

// lastTraces has, for each task, the last trace of it and of all that were released
// before it. Planned tasks and those of top-ups are two series.
func (r *rig) lastTraces(ctx context.Context, seen *evidence) ([]trace, error) {
	last := make([]trace, len(seen.tallies))
	note := func(t trace) {
		if t.task >= 0 && t.task < len(last) { // The checker reports the others.
			last[t.task] = laterTrace(last[t.task], t)
		}
	}
	for _, events := range seen.arrivals {
		for _, event := range events {
			note(trace{at: event.stored, task: event.n, isEvent: true})
		}
	}
	for _, table := range watchedTables {
		var row trace
		rows, _ := r.control.Query(ctx, `SELECT n, written_at FROM `+table)
		if _, err := pgx.ForEachRow(rows, []any{&row.task, &row.at}, func() error { note(row); return nil }); err != nil {
			return nil, err
		}
	}
	for n := 1; n < len(last); n++ {
		if n != r.feed.work.planned {
			last[n] = laterTrace(last[n], last[n-1])
		}
	}
	return last, nil
}

func (rs recoveries) took(h healing) (toResume, toCatchUp time.Duration) {
	return uptime(span{h.at, h.resumed}, rs.outages), uptime(span{h.at, h.caughtUp.at}, rs.outages)
}

func (rs recoveries) violations() (found []string) {
	for _, h := range rs.healings {
		after := fmt.Sprintf("after fault %d, %s, ", h.fault.number, h.fault.name)
		switch toResume, toCatchUp := rs.took(h); {
		case h.resumed.IsZero():
			found = append(found, after+"work never resumed")
		case toResume > resumeBound:
			found = append(found, after+fmt.Sprintf("work resumed only in %.1f s", toResume.Seconds()))
		case toCatchUp > catchUpBound:
			found = append(found, after+fmt.Sprintf("the tasks sent so far were finished only in %.1f s, with %s", toCatchUp.Seconds(), h.caughtUp))
		}
	}
	return found
}

// print writes Markdown.
func (rs recoveries) print(out io.Writer) {
	line := func(format string, args ...any) { _, _ = fmt.Fprintf(out, format+"\n", args...) }
	line("\n| Longest time after the healing of | To resume (bound: %.0f s) | To catch up (bound: %.0f s) |\n|---|---:|---:|",
		resumeBound.Seconds(), catchUpBound.Seconds())
	for _, k := range kinds {
		var toResume, toCatchUp time.Duration
		for _, h := range rs.healings {
			if h.fault.kind == k {
				resumed, caughtUp := rs.took(h)
				toResume, toCatchUp = max(toResume, resumed), max(toCatchUp, caughtUp)
			}
		}
		if toResume > 0 {
			line("| %s | %.1f s | %.1f s |", k.name, toResume.Seconds(), toCatchUp.Seconds())
		}
	}
}
