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

// Tasks lists unfinished tasks, oldest first. A queued one that only waits for its turn is
// left out, unless the filter names Refs, a Key, a Root or that state.
func (a *Admin) Tasks(ctx context.Context, filter Filter, page Page) (List[Task], error) {
	found, err := list(ctx, a, KindTask, tasksView, filter, page)
	if err != nil {
		return found, err
	}
	ctx, cancel := a.bounded(ctx, 1)
	defer cancel()
	_, err = addWaits(ctx, a.db, found.Items, listedAwaited)
	return found, a.failed(ctx, "list tasks", err)
}

// Effects lists effects, oldest first: those that need a decision, unless the
// filter names Refs, a Key or a State.
func (a *Admin) Effects(ctx context.Context, filter Filter, page Page) (List[Effect], error) {
	return list(ctx, a, KindEffect, effectsView, filter, page)
}

// Messages lists outgoing messages, oldest first: the unsent ones, unless the
// filter's State is "sent".
func (a *Admin) Messages(ctx context.Context, filter Filter, page Page) (List[Message], error) {
	view := unsentView
	if filter.State == stateSent {
		view = sentView
	}
	return list(ctx, a, KindMessage, view, filter, page)
}

// Audit lists what operators did, newest first.
func (a *Admin) Audit(ctx context.Context, filter Filter, page Page) (List[AuditEntry], error) {
	ctx, cancel := a.bounded(ctx, 1)
	defer cancel()
	found := List[AuditEntry]{Items: []AuditEntry{}}
	sel, err := page.selection(kindAudit, a.filterMeant(ctx, filter))
	if err != nil {
		return found, err
	}
	below, err := strconv.ParseInt(cmp.Or(page.After, "0"), 10, 64)
	if err != nil {
		return found, errPlace
	}
	entries, seqs, err := readAudit(ctx, a.db, sel, below)
	if len(entries) == sel.Limit {
		entries = entries[:sel.Limit-1]
		found.Next = strconv.FormatInt(seqs[len(entries)-1], 10)
	}
	found.Items = entries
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

func list[T any, R pointerTo[T]](ctx context.Context, a *Admin, kind Kind, view *view[R], filter Filter, page Page) (List[T], error) {
	ctx, cancel := a.bounded(ctx, 1)
	defer cancel()
	found := List[T]{Items: []T{}}
	sel, err := page.selection(kind, a.filterMeant(ctx, filter))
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
	found.Items, err = readView(ctx, a.db, view, sel)
	if len(found.Items) == sel.Limit {
		found.Items = found.Items[:sel.Limit-1]
		last := R(&found.Items[len(found.Items)-1]).summary()
		found.Next = fmt.Sprintf("%d_%s", last.CreatedAt.UnixMicro(), last.ID)
	}
	return found, a.failed(ctx, "list "+string(kind)+"s", err)
}
