package admin

import (
	"cmp"
	"context"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/google/uuid"

	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// Page is a place in a list.
type Page struct {
	// After is the Next of the page before, or empty for the first.
	After string
	// Limit is the most items, up to 1000. Default: 50.
	Limit int
}

// List is one page.
type List[T any] struct {
	Items []T `json:"items"`
	// Next is empty on the last page.
	Next string `json:"next,omitempty"`
}

const (
	defaultLimit = 50
	maxLimit     = 1000
)

// Tasks lists unfinished tasks, oldest first.
func (a *Admin) Tasks(ctx context.Context, filter Filter, page Page) (List[Task], error) {
	found, err := list(ctx, a, KindTask, tasksView, filter, page, taskOf)
	if err != nil {
		return found, err
	}
	ctx, cancel := a.bounded(ctx, 1)
	defer cancel()
	_, err = a.addWaits(ctx, found.Items, listedAwaited)
	return found, a.failed(ctx, "list tasks", err)
}

// Effects lists effects, oldest first: those that need a decision, unless the
// filter names Refs, a Key or a State.
func (a *Admin) Effects(ctx context.Context, filter Filter, page Page) (List[Effect], error) {
	return list(ctx, a, KindEffect, effectsView, filter, page, effectOf)
}

// Messages lists outgoing messages, oldest first: the unsent ones, unless the
// filter's State is "sent".
func (a *Admin) Messages(ctx context.Context, filter Filter, page Page) (List[Message], error) {
	view := unsentView
	if filter.State == stateSent {
		view = sentView
	}
	return list(ctx, a, KindMessage, view, filter, page, messageOf)
}

// Audit lists what operators did, newest first.
func (a *Admin) Audit(ctx context.Context, filter Filter, page Page) (List[AuditEntry], error) {
	ctx, cancel := a.bounded(ctx, 1)
	defer cancel()
	found := List[AuditEntry]{Items: []AuditEntry{}}
	sel, err := page.selection(kindAudit, filter)
	if err != nil {
		return found, err
	}
	below, err := strconv.ParseInt(cmp.Or(page.After, "0"), 10, 64)
	if err != nil {
		return found, errPlace
	}
	rows, err := readAudit(ctx, a.db, sel, below)
	if len(rows) == sel.Limit {
		rows = rows[:len(rows)-1]
		found.Next = strconv.FormatInt(rows[len(rows)-1].Seq, 10)
	}
	for _, r := range rows {
		found.Items = append(found.Items, AuditEntry{
			At: r.At, Actor: r.Actor, Action: Action(r.Action), Target: r.Target.String(),
			Consumer: r.Consumer, Scope: r.Scope, Key: r.Key, Detail: r.Detail,
		})
	}
	return found, a.failed(ctx, "read the audit", err)
}

var errPlace = invalid("the place to continue from is not one that this list gave")

// selection asks for one row more than the page holds, to learn if there is a next.
func (p Page) selection(kind Kind, filter Filter) (selection, error) {
	if p.Limit < 0 || p.Limit > maxLimit {
		return selection{}, invalid("a page holds 1 to %d items, not %d", maxLimit, p.Limit)
	}
	sel, _, err := filter.selection(kind)
	sel.Limit, sel.Bodies = cmp.Or(p.Limit, defaultLimit)+1, filter.named() || kind == KindEffect
	return sel, err
}

// row is a record of any of the store's views.
type row interface{ Common() *record }

func list[R row, T any](ctx context.Context, a *Admin, kind Kind, view *view[R], filter Filter, page Page, show func(R) T) (List[T], error) {
	ctx, cancel := a.bounded(ctx, 1)
	defer cancel()
	found := List[T]{Items: []T{}}
	sel, err := page.selection(kind, filter)
	if err != nil {
		return found, err
	}
	if page.After != "" {
		at, id, _ := strings.Cut(page.After, "_")
		micros, timeErr := strconv.ParseUint(at, 10, 56)
		parsed, idErr := uuid.Parse(id)
		if timeErr != nil || idErr != nil {
			return found, errPlace
		}
		sel.AfterTime, sel.AfterID = time.UnixMicro(int64(micros)), pg.ID(parsed)
	}
	var last *record
	err = view.Each(ctx, a.db, sel, func(r R) {
		if len(found.Items) == sel.Limit-1 {
			found.Next = fmt.Sprintf("%d_%s", last.CreatedAt.UnixMicro(), last.ID)
			return
		}
		found.Items, last = append(found.Items, show(r)), r.Common()
	})
	return found, a.failed(ctx, "list "+string(kind)+"s", err)
}

func taskOf(t *taskRecord) Task {
	if t.State == string(schema.Waiting) {
		t.Error = "" // It only repeats the waits, and nothing has failed.
	}
	return Task{
		Ref: refOf(&t.record), Consumer: t.Consumer, Scope: t.Scope, Key: t.Key, Hop: t.Hop, Subject: t.Subject,
		State: t.State, Reason: t.Reason, Error: t.Error, Attempts: t.Attempts, Abandoning: t.Abandoning,
		CreatedAt: t.CreatedAt, UpdatedAt: t.UpdatedAt, DueAt: t.DueAt, Header: t.Message.Header, Payload: t.Message.Payload,
		Actions: allowed(t, taskRefusal, Redrive, Abandon, Discard), id: t.ID,
	}
}

func effectOf(e *effectRecord) Effect {
	shown := Effect{
		Ref: refOf(&e.record), Reference: e.ID.String(), Name: e.Name, Label: e.Label,
		Consumer: e.Consumer, Scope: e.Scope, Key: e.Key, Hop: e.Hop, State: e.State, Reason: e.Reason, Error: e.Error,
		Attempt: e.Attempt, ResemblesKey: e.ResemblesKey, Approved: e.Approved, Input: e.Input, Output: e.Output,
		CreatedAt: e.CreatedAt, UpdatedAt: e.UpdatedAt,
		Actions: allowed(e, effectRefusal, ResolveDone, ResolveAbsent, Approve, Reject),
	}
	if !e.Undoes.IsZero() {
		shown.Undoes = e.Undoes.String()
	}
	if !e.Resembles.IsZero() {
		shown.Resembles = e.Resembles.String()
	}
	return shown
}

func messageOf(m *messageRecord) Message {
	return Message{
		Ref: refOf(&m.record), Consumer: m.Consumer, Scope: m.Scope, Key: m.Key, Hop: m.Hop, Parent: m.Parent,
		Subject: m.Subject, OrderingKey: m.OrderingKey, State: m.State, Reason: m.Reason, Error: m.Error, Failures: m.Failures,
		CreatedAt: m.CreatedAt, SentAt: m.SentAt, Stream: m.Stream, Sequence: m.Sequence, Unverified: m.Unverified, Payload: m.Payload,
		Actions: allowed(m, messageRefusal, Retry, Drop, Republish),
	}
}
