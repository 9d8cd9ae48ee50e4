package admin

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel/internal/schema"
)

// Status is the state of a schema at one time.
type Status struct {
	// At is Postgres's time. Ages are measured from it.
	At        time.Time  `json:"at"`
	Consumers []Consumer `json:"consumers"`
	Outbox    Outbox     `json:"outbox"`
	Paused    []Pause    `json:"paused"`
	// Limits has the limits on memos and effects that were used in the last day.
	Limits []Limit `json:"limits"`
	// Attention is what is parked or stuck, by reason, the most urgent first.
	// Waiting tasks are not part of it.
	Attention []Group `json:"attention"`
	// Queues has the consumers that have a backlog in Postgres.
	Queues []Queue `json:"queues"`
	// Schedules counts them, and names those that are stuck.
	Schedules ScheduleSummary `json:"schedules"`
	// Losses is the consumers that have lost commits, and wait for [Admin.Recover].
	Losses []Loss `json:"losses,omitempty"`
}

// Level is how many wait, and since when the oldest has.
type Level struct {
	Count  int64     `json:"count"`
	Oldest time.Time `json:"oldest,omitzero"`
}

// Consumer is one inbox and its unfinished tasks.
type Consumer struct {
	Name    string `json:"name"`
	Stream  string `json:"stream"` // empty for an inbox with no broker
	Durable string `json:"durable"`
	// SeenAt is when a process last said that it uses this inbox.
	SeenAt time.Time `json:"seen_at,omitzero"`
	// Backlog is the messages that the broker has not had acked. It is nil if
	// there is no broker to ask, or if BrokerError says why it did not answer.
	Backlog     *int64 `json:"backlog"`
	BrokerError string `json:"broker_error,omitempty"`
	Running     Level  `json:"running"`
	Retrying    Level  `json:"retrying"`
	Held        Level  `json:"held"`
	Dead        Level  `json:"dead"`
	Conflicts   Level  `json:"conflicts"`
	// DurablePausedUntil is set while the durable is paused in NATS. That stops only its messages; see [Admin.Pause].
	DurablePausedUntil time.Time `json:"durable_paused_until,omitzero"`
	// Waiting is the tasks that wait for a signal, a child or a time.
	Waiting Level `json:"waiting"`
	// Workers counts the running copies of the worker. One that was killed counts for up
	// to 92 seconds more.
	Workers int `json:"workers"`
	// Unattended is set if no worker is alive and there is work for one: tasks
	// that are Overdue, or a backlog that nobody is fetching.
	Unattended bool `json:"unattended"`
	// Overdue is the tasks that have been due for over 10 seconds with no live
	// worker. Its Oldest is when the first came due.
	Overdue Level `json:"overdue"`
}

// Outbox is the state of the outgoing messages.
type Outbox struct {
	// Unsent is the lag. It includes Stuck and leaves out Delayed.
	Unsent  Level `json:"unsent"`
	Stuck   Level `json:"stuck"`
	Delayed int64 `json:"delayed"`
	// Unverified counts the kept messages that a stream may hold twice.
	Unverified int64 `json:"unverified"`
}

// Limit is the state of an effect.Limit that was used in the last day, summed over all
// its scopes. The tasks that it has parked have the reason "limited".
type Limit struct {
	Name string `json:"name"`
	// Running counts the calls under way. It is 0 for a limit without AtOnce.
	Running int64 `json:"running"`
	// WaitedSeconds adds up how long calls have waited for their turn. A scope's share is
	// forgotten after a day without a call.
	WaitedSeconds float64 `json:"waited_seconds"`
	// ClosedUntil is set while a provider's Retry-After keeps calls back, in any scope.
	ClosedUntil time.Time `json:"closed_until,omitzero"`
}

// Kind is what a group holds and an action works on.
type Kind string

// The kinds.
const (
	KindTask    Kind = "task"
	KindEffect  Kind = "effect"
	KindMessage Kind = "message"
)

// Group is the records of one kind that wait for one reason. A [Filter] with
// its Consumer, State and Reason lists them.
type Group struct {
	Kind     Kind   `json:"kind"`
	Consumer string `json:"consumer"`
	State    string `json:"state"`
	Reason   string `json:"reason"`
	Level
	// NeedsPerson is false for tasks that are retrying by themselves, and for
	// unknown effects that such tasks may yet settle.
	NeedsPerson bool   `json:"needs_person"`
	Remedy      string `json:"remedy"`
}

// Minute is what was counted in one minute. A crash loses some counts.
type Minute struct {
	At         time.Time `json:"at"`
	Done       int64     `json:"done"`
	Duplicates int64     `json:"duplicates"`
	// Parked counts the tasks that came to need a person: dead, held or a conflict.
	Parked int64 `json:"parked"`
	// GivenUp counts those that were cancelled, abandoned or discarded, or that expired.
	GivenUp int64 `json:"given_up"`
}

const (
	// brokerWait bounds a question to the broker, so that what Postgres knows
	// can still be shown while the broker is down.
	brokerWait = 3 * time.Second
	maxSpan    = 8 * 24 * time.Hour
)

// Status measures what is unfinished. It reads no finished key.
func (a *Admin) Status(ctx context.Context) (*Status, error) {
	ctx, cancel := a.bounded(ctx, 1)
	defer cancel()
	s := &Status{Attention: []Group{}}
	if err := a.measure(ctx, s); err != nil {
		return nil, a.failed(ctx, "read the status", err)
	}
	slices.SortFunc(s.Consumers, func(a, b Consumer) int { return cmp.Compare(a.Name, b.Name) })
	slices.SortFunc(s.Attention, func(a, b Group) int {
		return cmp.Or(a.urgency()-b.urgency(), cmp.Compare(b.Count, a.Count), cmp.Compare(a.Consumer, b.Consumer), cmp.Compare(a.Reason, b.Reason))
	})
	var wg sync.WaitGroup
	for i := range s.Consumers {
		if c := &s.Consumers[i]; a.js != nil && c.Stream != "" {
			wg.Go(func() { a.askBacklog(ctx, c) })
		}
	}
	var err error
	s.Losses, _, err = a.findLosses(ctx)
	wg.Wait()
	if err != nil {
		return nil, a.failed(ctx, "read the status", err)
	}
	return s, nil
}

func (a *Admin) measure(ctx context.Context, s *Status) (err error) {
	if s.Consumers, err = readConsumers(ctx, a.db); err != nil {
		return err
	}
	groups, err := readGroups(ctx, a.db)
	if err != nil {
		return err
	}
	for _, g := range groups {
		s.count(g)
	}
	if s.Limits, err = readLimits(ctx, a.db); err != nil {
		return err
	}
	if s.Paused, err = a.readPaused(ctx); err != nil {
		return err
	}
	if s.Queues, err = readQueues(ctx, a.db); err != nil {
		return err
	}
	s.noteCycles()
	if s.Schedules, err = a.summarizeSchedules(ctx); err != nil {
		return err
	}
	if s.Outbox.Unverified, err = countUnverified(ctx, a.db); err != nil {
		return err
	}
	s.At, err = a.db.Now(ctx)
	return err
}

func (s *Status) count(g Group) {
	switch {
	case g.Kind == KindTask:
		s.consumer(g.Consumer).level(g.State).add(g.Level)
	case g.State == "delayed":
		s.Outbox.Delayed += g.Count
	case g.State == stateStuck:
		s.Outbox.Stuck.add(g.Level)
		fallthrough
	case g.Kind == KindMessage:
		s.Outbox.Unsent.add(g.Level)
	}
	onCourse := g.Kind == KindTask && (g.State == string(schema.Running) || g.State == string(schema.Waiting))
	if g.Reason != "" && !onCourse {
		s.Attention = append(s.Attention, g)
	}
}

// consumer adds an inbox that has tasks but has not yet registered.
func (s *Status) consumer(name string) *Consumer {
	i := slices.IndexFunc(s.Consumers, func(c Consumer) bool { return c.Name == name })
	if i < 0 {
		i, s.Consumers = len(s.Consumers), append(s.Consumers, Consumer{Name: name})
	}
	return &s.Consumers[i]
}

func (c *Consumer) level(state string) *Level {
	switch schema.State(state) {
	case schema.Running:
		return &c.Running
	case schema.Retrying:
		return &c.Retrying
	case schema.Waiting:
		return &c.Waiting
	case schema.Dead:
		return &c.Dead
	case schema.Conflict:
		return &c.Conflicts
	default:
		return &c.Held
	}
}

func (l *Level) add(other Level) {
	if l.Count == 0 || other.Oldest.Before(l.Oldest) {
		l.Oldest = other.Oldest
	}
	l.Count += other.Count
}

// urgency puts first what leaves the outside world in doubt.
func (g Group) urgency() int {
	byState := []string{"held", stateStuck, "dead", "conflict"}
	switch {
	case !g.NeedsPerson:
		return len(byState)
	case g.Kind == KindEffect:
		return -1
	}
	return slices.Index(byState, g.State)
}

func (a *Admin) askBacklog(ctx context.Context, c *Consumer) {
	var durable jetstream.Consumer
	err := a.askBroker(ctx, func(ctx context.Context) (err error) {
		durable, err = a.js.Consumer(ctx, c.Stream, c.Durable)
		return err
	})
	if err != nil {
		c.BrokerError = err.Error()
		return
	}
	info := durable.CachedInfo()
	c.Backlog = new(int64(info.NumPending) + int64(info.NumAckPending))
	if info.Paused && info.Config.PauseUntil != nil {
		c.DurablePausedUntil = *info.Config.PauseUntil
	}
	unfetched := info.NumPending > 0 && info.NumWaiting == 0 && info.NumAckPending == 0
	c.Unattended = c.Unattended || unfetched && c.Workers == 0
}

// Activity returns every minute of the last span, oldest first, for one
// consumer or, if that is empty, for all. Counts are kept for 8 days.
func (a *Admin) Activity(ctx context.Context, consumer string, span time.Duration) ([]Minute, error) {
	ctx, cancel := a.bounded(ctx, 1)
	defer cancel()
	if span < time.Minute || span > maxSpan {
		return nil, invalid("the span must be from a minute to 8 days, not %s", span)
	}
	if err := checkText("consumer", consumer); err != nil {
		return nil, err
	}
	minutes, err := readActivity(ctx, a.db, consumer, int(span/time.Minute))
	return minutes, a.failed(ctx, "read the activity", err)
}
