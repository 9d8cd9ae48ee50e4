package admin

import (
	"cmp"
	"fmt"
	"regexp"
	"strings"
	"time"

	"github.com/semel/semel/internal/journal"
)

// Wait is one thing that a parked task waits for.
type Wait struct {
	Name string `json:"name"`
	// Kind is "sleep", "signal", "next", "children" or "first". A "children" wait ends once all
	// its children have, and a "first" wait with any one of its signals or children.
	Kind  string    `json:"kind"`
	Since time.Time `json:"since"`
	// Until is when it ends by itself. It is zero if it never does.
	Until time.Time `json:"until,omitzero"`
	// Signals has the names of the signals that would end it.
	Signals []string `json:"signals,omitempty"`
	// Mailbox is the one that a "next" wait reads.
	Mailbox string `json:"mailbox,omitempty"`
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
	if w.Mailbox != "" {
		lacks = append(lacks, "a message in mailbox "+w.Mailbox)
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

// hashOfChildren ends the name of a wait for several children, to make it unique.
var hashOfChildren = regexp.MustCompile(` \([0-9a-f]{8}\)$`)

func awaitedText(kind, name string) string {
	switch journal.WaitKind(kind) {
	case journal.WaitSleep:
		return "the end of the sleep " + name
	case journal.WaitSignal:
		return "the signal " + name
	case journal.WaitNext:
		return "the message " + name
	case journal.WaitChildren:
		return "the child " + hashOfChildren.ReplaceAllString(name, "")
	}
	return "the first of several things (" + name + ")"
}

// events tells of the wait's start, and of its end unless that is zero.
func (w Wait) events(consumer, hop string, ended time.Time, winner string) []Event {
	awaited := awaitedText(w.Kind, w.Name)
	began := Event{At: w.Since, Kind: "wait", Consumer: consumer, Hop: hop, Summary: "began to wait for " + awaited}
	if !w.Until.IsZero() {
		began.Summary += ", until " + deadlineText(w.Until)
	}
	if ended.IsZero() {
		return []Event{began}
	}
	if w.Kind == string(journal.WaitNext) && winner != "timer" {
		winner = "a message"
	}
	return []Event{began, {
		At: ended, Kind: "wait", Consumer: consumer, Hop: hop, Summary: "stopped waiting for " + awaited, Detail: "ended by " + winner,
		Seconds: secondsBetween(w.Since, ended),
	}}
}
