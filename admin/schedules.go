package admin

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/semel/semel/internal/kit/text"
	"github.com/semel/semel/internal/queue/schedule"
)

// Schedule is a schedule as it stands. tasks.Schedule explains its settings.
type Schedule struct {
	Scope      string `json:"scope"`
	Name       string `json:"name"`
	Cron       string `json:"cron"`
	Zone       string `json:"zone"`
	Subject    string `json:"subject"`
	Payload    Data   `json:"payload,omitempty"`
	LatestOnly bool   `json:"latest_only"`
	Overlap    bool   `json:"overlap"`
	// Next is the oldest tick that has not been sent, and Last the newest that has.
	Next time.Time `json:"next"`
	Last time.Time `json:"last,omitzero"`
	// LastKey is the key of the last tick's task.
	LastKey string `json:"last_key,omitempty"`
	// Stuck is empty, or why its ticks do not become finished tasks: held, unsent, no_handler,
	// no_consumer, no_worker, behind or unreadable. Problem says it in words, and Remedy what to do.
	Stuck   string `json:"stuck,omitempty"`
	Problem string `json:"problem,omitempty"`
	Remedy  string `json:"remedy,omitempty"`
}

// ScheduleSummary is how the schedules of a schema stand.
type ScheduleSummary struct {
	Count      int64 `json:"count"`
	StuckCount int64 `json:"stuck_count"`
	// Stuck has the first 20, without their payloads.
	Stuck []Schedule `json:"stuck"`
	// NeedsPerson is set if one is stuck, other than for want of a consumer: a program that
	// Semel does not know may read its ticks.
	NeedsPerson bool `json:"needs_person"`
}

const shownSchedules = 20

var scheduleTroubles = map[schedule.Trouble]struct{ problem, remedy string }{
	schedule.Held: {"its next tick waits for the last, which is held", "Settle the task of the last tick; `semel inspect` says how."},
	schedule.Unsent: {"its last tick is stuck in the outbox",
		"Check that a relay runs and that a stream takes the subject, or set another subject. See `semel list messages`."},
	schedule.NoHandler: {"the consumer that took its last tick has no handler for it", "Deploy a handler for the subject, or set another subject."},
	schedule.NoConsumer: {"no consumer of this schema has a handler for its subject",
		"Start a worker with a handler for the subject, or set another subject. If another program reads the ticks, nothing is wrong."},
	schedule.NoWorker: {"its next tick is late, for want of a worker",
		"Start a worker of the consumer that takes the subject. If that one is retired, set another subject or allow overlap."},
	schedule.Behind: {"its next tick is late, since the last has not ended",
		"See the task of the last tick. If ticks take longer than the time between them, allow overlap or keep the latest only."},
	schedule.Unreadable: {"a worker could not make its next tick", "Mend what the error names, as by building the workers with a Go that knows the zone. Or delete the schedule, and set it anew."},
}

func newSchedule(s schedule.Standing) Schedule {
	words := scheduleTroubles[s.Trouble]
	shown := Schedule{
		Scope: s.Scope, Name: s.Name, Cron: s.Cron, Zone: s.Zone, Subject: s.Subject, Payload: s.Payload, LatestOnly: s.LatestOnly, Overlap: s.Overlap,
		Next: s.Next.UTC(), Last: s.Last.UTC(), Stuck: string(s.Trouble), Problem: words.problem, Remedy: words.remedy,
	}
	if s.Cause != "" {
		shown.Problem += " (" + s.Cause + ")"
	}
	if !s.Last.IsZero() {
		shown.LastKey = schedule.Key(s.Name, s.Last)
	}
	return shown
}

// Schedules lists schedules by scope and name: those of one scope or, if that is nil, of all.
func (a *Admin) Schedules(ctx context.Context, scope *string, page Page) (List[Schedule], error) {
	found := List[Schedule]{Items: []Schedule{}}
	if page.Limit < 0 || page.Limit > maxLimit {
		return found, invalid("a page holds 1 to %d items, not %d", maxLimit, page.Limit)
	}
	var after schedule.Address
	if page.After != "" && json.Unmarshal([]byte(page.After), &after) != nil {
		return found, errPlace
	}
	if err := cmp.Or(checkText("scope", *cmp.Or(scope, new(""))), checkText("place", after.Scope+after.Name)); err != nil {
		return found, err
	}
	ctx, cancel := a.bounded(ctx, 1)
	defer cancel()
	limit := cmp.Or(page.Limit, defaultLimit)
	rows, err := schedule.List(ctx, a.db, scope, after, limit+1)
	if len(rows) > limit {
		rows = rows[:limit]
		place, _ := json.Marshal(rows[limit-1].Address) // Texts always encode.
		found.Next = string(place)
	}
	for _, s := range rows {
		found.Items = append(found.Items, newSchedule(s))
	}
	return found, a.failed(ctx, "list schedules", err)
}

// Schedule returns one schedule, or nil if there is none of that name in the scope.
func (a *Admin) Schedule(ctx context.Context, scope, name string) (*Schedule, error) {
	ctx, cancel := a.bounded(ctx, 1)
	defer cancel()
	s, err := schedule.Find(ctx, a.db, schedule.Address{Scope: scope, Name: name})
	if s == nil {
		return nil, a.scheduleFailed(ctx, "read a schedule", err)
	}
	return new(newSchedule(*s)), nil
}

// SetSchedule adds a schedule or changes it, as tasks.Client.SetSchedule does, and reports
// whether anything changed. It reads the fields of s up to Overlap. The actor is required.
func (a *Admin) SetSchedule(ctx context.Context, s Schedule, actor, note string) (changed bool, err error) {
	by, err := scheduleAuthor(actor, note)
	if err != nil {
		return false, err
	}
	ctx, cancel := a.bounded(ctx, 1)
	defer cancel()
	_, changed, err = schedule.Set(ctx, a.db, nil, schedule.Definition{
		Address: schedule.Address{Scope: s.Scope, Name: s.Name}, Cron: s.Cron, Zone: s.Zone, Subject: s.Subject, Payload: s.Payload,
		LatestOnly: s.LatestOnly, Overlap: s.Overlap,
	}, by)
	return changed && err == nil, a.scheduleFailed(ctx, "set", err)
}

// DeleteSchedule removes a schedule with the ticks that it has not sent, and reports whether
// it was there. The actor is required.
func (a *Admin) DeleteSchedule(ctx context.Context, scope, name, actor, note string) (found bool, err error) {
	by, err := scheduleAuthor(actor, note)
	if err != nil {
		return false, err
	}
	ctx, cancel := a.bounded(ctx, 1)
	defer cancel()
	found, err = schedule.Delete(ctx, a.db, nil, schedule.Address{Scope: scope, Name: name}, by)
	return found, a.scheduleFailed(ctx, "delete", err)
}

func scheduleAuthor(actor, note string) (schedule.Author, error) {
	if strings.TrimSpace(actor) == "" {
		return schedule.Author{}, invalid("a change to a schedule needs an actor, for the audit")
	}
	return schedule.Author{Actor: actor, Note: note}, cmp.Or(checkText("actor", actor), checkText("note", note))
}

func (a *Admin) scheduleFailed(ctx context.Context, doing string, err error) error {
	if errors.Is(err, schedule.ErrBad) {
		return fmt.Errorf("%w: %w", ErrInvalid, err)
	}
	return a.failed(ctx, doing, err)
}

func (a *Admin) summarizeSchedules(ctx context.Context) (ScheduleSummary, error) {
	count, notable, err := schedule.Survey(ctx, a.db)
	var stuck, unconsumed []Schedule
	for _, s := range notable {
		switch s.Trouble {
		case "":
		case schedule.NoConsumer:
			unconsumed = append(unconsumed, newSchedule(s))
		default:
			stuck = append(stuck, newSchedule(s))
		}
	}
	all := slices.Concat(stuck, unconsumed)
	return ScheduleSummary{
		Count: count, StuckCount: int64(len(all)), Stuck: append([]Schedule{}, all[:min(len(all), shownSchedules)]...), NeedsPerson: len(stuck) > 0,
	}, err
}

func (d *doctor) examineSchedules(summary ScheduleSummary) {
	if summary.Count == 0 {
		return
	}
	var faults []fault
	for _, s := range summary.Stuck {
		faults = append(faults, fault{true, Warning, "schedule_" + s.Stuck, fmt.Sprintf("the %s, on %s, is stuck: %s", text.Schedule(s.Scope, s.Name), s.Subject, s.Problem), s.Remedy})
	}
	more := summary.StuckCount - int64(len(summary.Stuck))
	d.report("schedules", "schedules", "none is stuck", append(faults,
		fault{more > 0, Warning, "schedules", "the same goes for " + text.Count(more, "other schedule"), "See `semel schedule list`."})...)
}
