package admin

import (
	"fmt"
	"slices"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/google/uuid"

	"github.com/semel/semel/internal/kit/text"
	"github.com/semel/semel/internal/message/subject"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// Filter selects tasks, effects or messages. All fields that are set must
// match, and a field that does not apply to the kind is an error.
type Filter struct {
	// Refs are values of the records' Ref fields. A ref is an id, then "@" and
	// a version: an action skips a record that has changed since the ref was
	// read. A bare id stands for the record as it is now.
	Refs     []string
	Consumer string
	// Scope is nil for every scope, since the empty scope is one.
	Scope *string
	// Key also matches a message that the key's task sent.
	Key string
	// Root is the key at the top of a tree. It matches that key too.
	Root   string
	State  string
	Reason string
	// Subject may have NATS wildcards. Tasks and messages only.
	Subject string
	// Name is an effect's name.
	Name string
	// Stream is where a message was sent.
	Stream string
	// Error is text that the error contains, in any letter case.
	Error string
	// Since leaves out what was created, or for sent messages sent, earlier.
	Since time.Time
	// Before leaves out what has come, or has changed, later. To act on exactly
	// what a dry run showed, use [Request.Preview].
	Before time.Time
}

// kindAudit lets the audit's filter be checked like the others.
const kindAudit Kind = "audit entry"

const (
	stateSent  = "sent"
	stateStuck = "stuck"
	// maxText bounds a filter's strings, an actor and a note.
	maxText = 1024
)

func invalid(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrInvalid, fmt.Sprintf(format, args...))
}

// checkText refuses what Postgres would, with a better message.
func checkText(what, s string) error {
	switch {
	case len(s) > maxText:
		return invalid("the %s is %d bytes long, and the limit is %d", what, len(s), maxText)
	case !utf8.ValidString(s) || strings.ContainsRune(s, 0):
		return invalid("the %s holds a NUL or is not UTF-8", what)
	}
	return nil
}

func states(kind Kind) []string {
	switch kind {
	case KindTask:
		return []string{"queued", "running", "retrying", "waiting", "held", "dead", "conflict"}
	case KindEffect:
		return []string{"calling", "unknown", "done", "failed", "rejected", "held", "undoing", "undone"}
	default:
		return []string{"delayed", "waiting", "sending", stateStuck, stateSent}
	}
}

// check refuses a filter that could match nothing by mistake, or that has a
// field which would be ignored and so select too much.
func (f Filter) check(kind Kind) error {
	var scope string
	if f.Scope != nil {
		scope = *f.Scope
	}
	for _, field := range []struct {
		name, value string
		applies     bool
	}{
		{"consumer", f.Consumer, true},
		{"scope", scope, true},
		{"key", f.Key, true},
		{"root", f.Root, kind != kindAudit},
		{"state", f.State, kind != kindAudit},
		{"reason", f.Reason, kind != kindAudit},
		{"error", f.Error, kind != kindAudit},
		{"subject", f.Subject, kind == KindTask || kind == KindMessage},
		{"name", f.Name, kind == KindEffect},
		{"stream", f.Stream, kind == KindMessage && f.State == stateSent},
	} {
		if field.value != "" && !field.applies {
			return invalid("this kind of %s has no %s to filter by", kind, field.name)
		}
		if err := checkText(field.name, field.value); err != nil {
			return err
		}
	}
	if f.State != "" && !slices.Contains(states(kind), f.State) {
		return invalid("no %s has the state %q; the states are %s", kind, f.State, strings.Join(states(kind), ", "))
	}
	if f.Reason != "" && !slices.Contains(Reasons(), f.Reason) {
		return invalid("there is no reason %q; the reasons are %s", f.Reason, strings.Join(Reasons(), ", "))
	}
	if f.Subject != "" {
		if err := subject.CheckPattern(f.Subject); err != nil {
			return invalid("subject %q: %v", f.Subject, err)
		}
	}
	return nil
}

// named reports whether the filter asks for particular records.
func (f Filter) named() bool { return len(f.Refs) > 0 || f.Key != "" }

// asksForWaiting reports whether waiting tasks are meant, and do not merely match.
func (f Filter) asksForWaiting() bool {
	return f.named() || f.Root != "" || f.State == string(schema.Waiting) || f.Reason == string(schema.ReasonWaiting)
}

// empty does not count Before, which alone would select all there is.
func (f Filter) empty() bool {
	return !f.named() && f.Scope == nil && f.Since.IsZero() && f.Consumer+f.Root+f.State+f.Reason+f.Subject+f.Name+f.Stream+f.Error == ""
}

// selection also returns the version that each ref asks for, empty for any.
func (f Filter) selection(kind Kind) (selection, map[pg.ID]string, error) {
	sel := selection{
		Scope: f.Scope, Consumer: f.Consumer, Key: f.Key, Root: f.Root, State: f.State, Reason: f.Reason, Error: f.Error,
		Name: f.Name, Stream: f.Stream, Since: f.Since, Before: f.Before,
	}
	if err := f.check(kind); err != nil {
		return sel, nil, err
	}
	if f.Subject != "" {
		sel.Subjects = subject.Regexp(f.Subject)
	}
	if kind == KindEffect && !f.named() {
		sel.Open = f.Reason != "" || slices.Contains([]string{"", "calling", "unknown", "held"}, f.State)
		sel.Undecided = f.State == ""
	}
	sel.SkipUnblocked = kind == KindTask && !f.named() && f.Root == "" && f.State == ""
	versions := make(map[pg.ID]string, len(f.Refs))
	for _, ref := range f.Refs {
		written, version, _ := strings.Cut(ref, "@")
		parsed, err := uuid.Parse(written)
		id := pg.ID(parsed)
		if err != nil || id.IsZero() {
			return sel, nil, invalid(`"%s" is not a ref, as the lists show them; to give a key, filter by key`, text.Clip(ref, 100))
		}
		if _, twice := versions[id]; !twice {
			sel.IDs = append(sel.IDs, id)
		}
		if versions[id] == "" {
			versions[id] = version
		}
	}
	return sel, versions, nil
}
