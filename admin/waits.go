package admin

import (
	"cmp"
	"context"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/semel/semel/internal/journal"
	"github.com/semel/semel/internal/kit/text"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// Wait is one thing that a parked task waits for.
type Wait struct {
	Name string `json:"name"`
	// Kind is "sleep", "signal", "children" or "first". A "children" wait ends once all
	// its children have, and a "first" wait with any one of its signals or children.
	Kind  string    `json:"kind"`
	Since time.Time `json:"since"`
	// Until is when it ends by itself. It is zero if it never does.
	Until time.Time `json:"until,omitzero"`
	// Signals has the names of the signals that would end it.
	Signals []string `json:"signals,omitempty"`
	// OpenChildren counts its children that have not ended. Children lists some or all of
	// them, starting with those that need a person.
	OpenChildren int            `json:"open_children,omitempty"`
	Children     []AwaitedChild `json:"children,omitempty"`
}

// AwaitedChild is a child that has not ended.
type AwaitedChild struct {
	// Name is the name that its parent gave to await.Start.
	Name string `json:"name"`
	Key  string `json:"key"`
	// Consumer, State and Reason are those of its [Task]. A child that is on its way to a
	// worker, or in a short handler's transaction, has no Task yet: its State is "queued"
	// and its Consumer is empty.
	Consumer string `json:"consumer,omitempty"`
	State    string `json:"state"`
	Reason   string `json:"reason,omitempty"`
}

// String says in one line what is waited for, and until when.
func (w Wait) String() string {
	var lacks []string
	for _, name := range w.Signals {
		lacks = append(lacks, "signal "+name)
	}
	if w.OpenChildren > 0 {
		lacks = append(lacks, w.childrenText())
	}
	line := cmp.Or(strings.Join(lacks, " or "), w.Kind+" "+w.Name)
	if !w.Until.IsZero() {
		line += " until " + deadlineText(w.Until)
	}
	return line
}

func (w Wait) childrenText() string {
	switch {
	case len(w.Children) == 0 && w.OpenChildren == 1:
		return "a child"
	case len(w.Children) == 0:
		return fmt.Sprintf("%d children", w.OpenChildren)
	case w.OpenChildren == 1:
		return fmt.Sprintf("child %s (%s)", w.Children[0].Key, w.Children[0].State)
	}
	return fmt.Sprintf("%d children, such as %s (%s)", w.OpenChildren, w.Children[0].Key, w.Children[0].State)
}

func deadlineText(t time.Time) string { return t.UTC().Format("2006-01-02 15:04:05 UTC") }

// listedAwaited is the most signals and children that a list shows for each task.
const listedAwaited = 10

// addWaits fills in the Waits of tasks, with up to limit signals and children
// for each. It reports whether a task may have more.
func (a *Admin) addWaits(ctx context.Context, tasks []Task, limit int) (more bool, err error) {
	byID := map[pg.ID]*Task{}
	var ids []pg.ID
	for i, task := range tasks {
		if task.State != string(schema.Running) && !task.Abandoning {
			byID[task.id], ids = &tasks[i], append(ids, task.id)
		}
	}
	if len(ids) == 0 {
		return false, nil
	}
	rows, err := readAwaited(ctx, a.db, ids, limit)
	rowsOf, places := map[pg.ID]int{}, map[pg.ID]int{}
	for _, r := range rows {
		task := byID[r.Task]
		rowsOf[r.Task]++
		more = more || rowsOf[r.Task] == limit
		if _, placed := places[r.Wait]; !placed {
			places[r.Wait] = len(task.Waits)
			task.Waits = append(task.Waits, Wait{Name: r.Name, Kind: r.Kind, Since: r.Since, Until: orZero(r.Deadline), OpenChildren: r.OpenChildren})
		}
		task.Waits[places[r.Wait]].lack(r)
	}
	return more, err
}

func (w *Wait) lack(r awaitedRecord) {
	switch {
	case r.Child != "":
		w.Children = append(w.Children, AwaitedChild{r.Lacks, r.Child, r.ChildConsumer, cmp.Or(r.ChildState, "queued"), r.ChildReason})
	case r.Lacks != "":
		w.Signals = append(w.Signals, r.Lacks)
	}
}

func orZero(t *time.Time) time.Time {
	if t == nil {
		return time.Time{}
	}
	return *t
}

// hashOfChildren ends the name of a wait for several children, to make it unique.
var hashOfChildren = regexp.MustCompile(` \([0-9a-f]{8}\)$`)

func awaitedText(kind, name string) string {
	switch journal.WaitKind(kind) {
	case journal.WaitSleep:
		return "the end of the sleep " + name
	case journal.WaitSignal:
		return "the signal " + name
	case journal.WaitChildren:
		return "the child " + hashOfChildren.ReplaceAllString(name, "")
	}
	return "the first of several things (" + name + ")"
}

// inspectWaits adds to a timeline what its tasks wait for, the waits that they
// have made, and the signals and cancels that the key was sent.
func (a *Admin) inspectWaits(ctx context.Context, t *Timeline) error {
	more, err := a.addWaits(ctx, t.Tasks, maxPart)
	if err != nil {
		return err
	}
	t.Truncated = t.Truncated || more
	steps, receipts, err := waitHistory(ctx, a.db, t.Scope, t.Key, maxPart+1)
	if err != nil {
		return err
	}
	for _, s := range slices.Backward(cut(t, steps)) {
		awaited := awaitedText(s.Kind, s.Name)
		began := "began to wait for " + awaited
		if s.Deadline != nil {
			began += ", until " + deadlineText(*s.Deadline)
		}
		t.Events = append(t.Events, Event{At: s.CreatedAt, Kind: "wait", Consumer: s.Consumer, Hop: s.Hop, Summary: began})
		if s.EndedAt != nil {
			t.Events = append(t.Events, Event{At: *s.EndedAt, Kind: "wait", Consumer: s.Consumer, Hop: s.Hop, Summary: "stopped waiting for " + awaited, Detail: "ended by " + s.Winner})
		}
	}
	for _, r := range slices.Backward(cut(t, receipts)) {
		sent := strings.TrimSpace(r.Kind + " " + r.Name)
		t.Events = append(t.Events, Event{
			At: r.At, Kind: r.Kind, State: r.Receipt, Summary: sent + ": " + r.Receipt, Detail: text.Clip(r.Detail, schema.MaxError),
		})
	}
	return nil
}
