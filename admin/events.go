package admin

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/semel/semel/internal/journal"
	"github.com/semel/semel/internal/kit/redact"
	"github.com/semel/semel/internal/kit/text"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// Event is one line of a timeline.
type Event struct {
	At time.Time `json:"at"`
	// Kind is queue, attempt, task, finished, duplicate, memo, effect, failure, message,
	// wait, signal, mailbox, cancel or operator.
	Kind     string `json:"kind"`
	Consumer string `json:"consumer"`
	Hop      string `json:"hop"`
	// State is the state, outcome or receipt that the event reports, if any.
	State   string `json:"state,omitempty"`
	Summary string `json:"summary"`
	// Detail is an error, a value or a note, cut to 4 KiB.
	Detail string `json:"detail,omitempty"`
	// Sender is who sent a signal, a message for a mailbox or a cancel, if that is known.
	Sender string `json:"sender,omitempty"`
	// Seconds is how long a step or the stay in the queue took. It is 0 if that is not known.
	Seconds float64 `json:"seconds,omitempty"`
}

// secondsBetween is 0 if the start is unknown, or if two clocks put it after the end.
func secondsBetween(start, end time.Time) float64 {
	if start.IsZero() {
		return 0
	}
	return max(end.Sub(start), 0).Seconds()
}

// seconds runs from the effect's first call to its outcome, so it includes any retries.
func (e *Effect) seconds() float64 {
	switch journal.EffectState(e.State) {
	case journal.EffectDone, journal.EffectFailed, journal.EffectRejected:
		return secondsBetween(e.firstSentAt, e.UpdatedAt)
	default:
		return 0
	}
}

func clipDetail(detail string) string {
	if len(detail) > schema.MaxError {
		detail = detail[:schema.MaxError] + "…"
	}
	return strings.ToValidUTF8(detail, "\uFFFD")
}

// tell completes the events: from the timeline's records, and from the rows that show only as
// events. Those of one instant stay in the order in which they are added here.
func (t *Timeline) tell(ctx context.Context, db *pg.DB, audit []AuditEntry) error {
	add := func(at time.Time, kind, consumer, hop, state, summary, detail string) *Event {
		t.Events = append(t.Events, Event{At: at, Kind: kind, Consumer: consumer, Hop: hop, State: state, Summary: summary, Detail: clipDetail(detail)})
		return &t.Events[len(t.Events)-1]
	}
	if err := t.addEvents(ctx, db, t.readQueueTimes, t.readWaits, t.readSendings); err != nil {
		return err
	}
	for _, task := range t.Tasks {
		if task.State == string(schema.Queued) {
			continue // It has its event already.
		}
		add(task.CreatedAt, "task", task.Consumer, task.Hop, task.State, "stored "+cmp.Or(task.Subject, "a request")+", now "+task.State, "")
	}
	if err := t.addEvents(ctx, db, t.readAttempts, t.readMemos, t.readFailures); err != nil {
		return err
	}
	for _, e := range t.Effects {
		name := e.Name + " " + e.Label
		if e.Undoes != "" {
			name = "the undo of " + name
		}
		add(e.CreatedAt, "effect", e.Consumer, e.Hop, "", "recorded "+name+" as "+e.Reference, string(e.Input))
		add(e.UpdatedAt, "effect", e.Consumer, e.Hop, e.State,
			fmt.Sprintf("%s is %s after %s", name, e.State, text.Count(e.Attempt, "call")), cmp.Or(e.Error, string(e.Output))).Seconds = e.seconds()
	}
	for _, a := range audit {
		add(a.At, "operator", a.Consumer, "", "", string(a.Action)+" by "+a.Actor, a.Detail)
	}
	for _, r := range t.Receipts {
		if !r.FinishedAt.IsZero() {
			summary := r.State
			if r.State == string(schema.Done) && r.Attempts > 1 {
				summary += fmt.Sprintf(" on attempt %d", r.Attempts)
			}
			if r.State == string(schema.Abandoned) && r.Cancelled != "" {
				summary += " after a cancel: " + r.Cancelled
			}
			add(r.FinishedAt, "finished", r.Consumer, r.Hop, r.State, summary, string(r.Result))
		}
		if r.Duplicates > 0 {
			add(r.LastSeen, "duplicate", r.Consumer, r.Hop, "", "absorbed "+text.Count(r.Duplicates, "duplicate"), "")
		}
	}
	for _, m := range t.Messages {
		if m.State == stateSent {
			add(m.CreatedAt, "message", m.Consumer, "", m.State, fmt.Sprintf("sent %s, stored in %s at %d", m.Subject, m.Stream, m.Sequence), string(m.Payload))
		} else {
			add(m.CreatedAt, "message", m.Consumer, "", m.State, m.Subject+" is "+m.State+" in the outbox", cmp.Or(m.Error, string(m.Payload)))
		}
	}
	for i, e := range t.Events {
		if e.Kind == "attempt" || e.Kind == "operator" { // An earlier release stored their errors whole.
			t.Events[i].Detail = redact.Text(e.Detail)
		}
	}
	slices.SortStableFunc(t.Events, func(a, b Event) int { return a.At.Compare(b.At) })
	return nil
}

func (t *Timeline) addEvents(ctx context.Context, db *pg.DB, sources ...func(context.Context, *pg.DB) ([]Event, error)) error {
	for _, read := range sources {
		events, err := read(ctx, db)
		if err != nil {
			return err
		}
		t.Events = append(t.Events, events...)
	}
	return nil
}
