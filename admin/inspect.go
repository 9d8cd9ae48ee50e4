package admin

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/semel/semel/internal/pg"
)

// Timeline is all that is known of a key in one scope.
type Timeline struct {
	Scope string `json:"scope"`
	Key   string `json:"key"`
	// OtherScopes are where else an inbox knows this key.
	OtherScopes []string `json:"other_scopes,omitempty"`
	// Root and Parent are the keys that led here, or empty at an entry point.
	Root     string  `json:"root,omitempty"`
	Parent   string  `json:"parent,omitempty"`
	Children []Child `json:"children"`
	// Events tell the story, oldest first. There are none for an unknown key.
	Events   []Event    `json:"events"`
	Receipts []Receipt  `json:"receipts"`
	Tasks    []Task     `json:"tasks"`
	Effects  []Effect   `json:"effects"`
	Messages []Message  `json:"messages"`
	Progress []Progress `json:"progress,omitempty"`
	// Truncated is set if a part had over 200 entries, and was cut there.
	Truncated bool `json:"truncated"`
}

// Receipt is what one consumer's inbox holds for a key at one hop.
type Receipt struct {
	Consumer string `json:"consumer"`
	Hop      string `json:"hop"`
	Root     string `json:"root,omitempty"`
	Parent   string `json:"parent,omitempty"`
	// State is done, abandoned, discarded or expired, or else that of its [Task].
	State      string    `json:"state"`
	Attempts   int       `json:"attempts"`
	Duplicates int       `json:"duplicates"`
	LastSeen   time.Time `json:"last_seen"`
	FinishedAt time.Time `json:"finished_at,omitzero"`
	Result     Data      `json:"result,omitempty"`
	// Cancelled is the reason of a cancel that reached the task.
	Cancelled string `json:"cancelled,omitempty"`
}

// Child is an operation that a key started.
type Child struct {
	Key string `json:"key"`
	// Consumer is empty, and State is that of the [Message], if no inbox of
	// this schema has the child. Otherwise State is that of its [Receipt].
	Consumer string `json:"consumer"`
	State    string `json:"state"`
	Subject  string `json:"subject,omitempty"`
	// Name is what its parent called it, if that was in await.Start.
	Name string `json:"name,omitempty"`

	// createdAt is that of its message, if no inbox has it.
	createdAt time.Time
}

// maxPart is the most entries in one part of a timeline.
const maxPart = 200

// Inspect returns a key's timeline, over all consumers and hops. A sent message
// shows under the task that sent it and under the task that it started.
func (a *Admin) Inspect(ctx context.Context, scope, key string) (*Timeline, error) {
	return a.timeline(ctx, scope, a.keyMeant(ctx, key), time.Time{})
}

// timeline finds a key that only a sent message has if that is among the latest, or was created at the given time.
func (a *Admin) timeline(ctx context.Context, scope, key string, createdAt time.Time) (*Timeline, error) {
	ctx, cancel := a.bounded(ctx, 1)
	defer cancel()
	if key == "" {
		return nil, invalid("the key is empty")
	}
	if err := cmp.Or(checkText("key", key), checkText("scope", scope)); err != nil {
		return nil, err
	}
	t := &Timeline{Scope: scope, Key: key}
	if err := a.inspect(ctx, t, createdAt); err != nil {
		return nil, a.failed(ctx, "inspect "+key, err)
	}
	return t, nil
}

func (a *Admin) inspect(ctx context.Context, t *Timeline, createdAt time.Time) (err error) {
	// First, so that a task which leaves its queue meanwhile shows twice, and not never.
	if t.Events, err = t.readQueued(ctx, a.db); err != nil {
		return err
	}
	if t.OtherScopes, err = t.readOtherScopes(ctx, a.db); err != nil {
		return err
	}
	if t.Receipts, err = t.readReceipts(ctx, a.db); err != nil {
		return err
	}
	for _, r := range t.Receipts {
		t.descendsFrom(r.Root, r.Parent)
	}
	if t.Children, err = t.readChildren(ctx, a.db); err != nil {
		return err
	}
	sel := selection{Scope: &t.Scope, Key: t.Key, Limit: maxPart + 1, Bodies: true}
	if t.Tasks, err = part(ctx, a, t, tasksView, sel); err != nil {
		return err
	}
	more, err := addWaits(ctx, a.db, t.Tasks, maxPart)
	if err != nil {
		return err
	}
	t.Truncated = t.Truncated || more
	if t.Effects, err = part(ctx, a, t, effectsView, sel); err != nil {
		return err
	}
	if t.Progress, err = t.readProgress(ctx, a.db); err != nil {
		return err
	}
	if err := a.inspectMessages(ctx, t, sel); err != nil {
		return err
	}
	if len(t.Receipts)+len(t.Tasks)+len(t.Effects)+len(t.Messages) == 0 {
		if err := a.inspectSent(ctx, t, sel, createdAt); err != nil {
			return err
		}
	}
	t.completeChildren()
	started, err := readStarted(ctx, a.db, t.Scope, []string{t.Key}, pg.ColumnOf(t.Children, func(c Child) string { return c.Key }))
	if err != nil {
		return err
	}
	for i, child := range t.Children {
		t.Children[i].Name, t.Children[i].Subject = started[child.Key].Name, cmp.Or(child.Subject, started[child.Key].Subject)
	}
	audit, _, err := readAudit(ctx, a.db, sel, 0)
	if err != nil {
		return err
	}
	return t.tell(ctx, a.db, cut(t, audit))
}

func (a *Admin) inspectMessages(ctx context.Context, t *Timeline, sel selection) error {
	// In this order a message that is sent meanwhile shows twice, and not never.
	unsent, err := part(ctx, a, t, unsentView, sel)
	if err != nil {
		return err
	}
	sel.SentBy = []string{t.Key, cmp.Or(t.Parent, t.Key)}
	t.Messages, err = part(ctx, a, t, sentView, sel)
	for _, m := range unsent {
		if !slices.ContainsFunc(t.Messages, func(sent Message) bool { return sent.Ref == m.Ref }) {
			t.Messages = append(t.Messages, m)
		}
	}
	return err
}

// inspectSent is for the key of an event that no inbox here has taken.
func (a *Admin) inspectSent(ctx context.Context, t *Timeline, sel selection, createdAt time.Time) error {
	places, err := findSent(ctx, a.db, t.Key, createdAt)
	for _, place := range places {
		if place.Scope == t.Scope {
			sel.CreatedAt = append(sel.CreatedAt, place.CreatedAt)
		} else if !slices.Contains(t.OtherScopes, place.Scope) {
			t.OtherScopes = append(t.OtherScopes, place.Scope)
		}
	}
	if err == nil && sel.CreatedAt != nil {
		t.Messages, err = part(ctx, a, t, sentView, sel)
	}
	return err
}

// descendsFrom passes over a handoff, whose parent is the key itself.
func (t *Timeline) descendsFrom(root, parent string) {
	if t.Root == "" && root != t.Key {
		t.Root = root
	}
	if t.Parent == "" && parent != t.Key {
		t.Parent = parent
	}
}

// completeChildren adds what only the messages tell: subjects, and children that no inbox has.
func (t *Timeline) completeChildren() {
	subjects, known := map[string]string{}, map[string]bool{t.Key: true}
	for _, m := range t.Messages {
		if subjects[m.Key] = m.Subject; m.Key == t.Key {
			t.descendsFrom("", m.Parent)
		}
	}
	for i, child := range t.Children {
		t.Children[i].Subject, known[child.Key] = cmp.Or(child.Subject, subjects[child.Key]), true
	}
	for _, m := range t.Messages {
		if !known[m.Key] {
			t.Children = append(t.Children, Child{Key: m.Key, State: m.State, Subject: m.Subject, createdAt: m.CreatedAt})
		}
	}
}

func part[T any, R pointerTo[T]](ctx context.Context, a *Admin, t *Timeline, view *view[R], sel selection) ([]T, error) {
	items, err := readView(ctx, a.db, view, sel)
	return cut(t, items), err
}

func cut[T any](t *Timeline, items []T) []T {
	if len(items) > maxPart {
		t.Truncated, items = true, items[:maxPart]
	}
	return items
}
