package admin

import (
	"context"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"time"
)

// filterForm is a [Filter] as a page shows it and passes it on.
type filterForm struct {
	Fields []filterField
	// Values has the fields that are set.
	Values url.Values
}

type filterField struct {
	Name, Label, Hint, Value string
	Options                  []string
}

// filterFields are those that apply to a kind. The audit has no kind.
func filterFields(kind Kind) []filterField {
	fields := []filterField{{Name: "consumer", Label: "Consumer"}, {Name: "scope", Label: "Scope"}, {Name: "key", Label: "Key"}}
	state := filterField{Name: "state", Label: "State", Options: states(kind)}
	subject := filterField{Name: "subject", Label: "Subject", Hint: "orders.>"}
	switch kind {
	case KindTask:
		fields = append(fields, subject, state)
	case KindEffect:
		fields = append(fields, filterField{Name: "name", Label: "Name"}, state)
	case KindMessage:
		fields = append(fields, subject, filterField{Name: "stream", Label: "Stream, if sent"}, state)
	default:
		return fields
	}
	return append(fields, filterField{Name: "reason", Label: "Reason", Options: Reasons()}, filterField{Name: "error", Label: "Error contains"},
		filterField{Name: "within", Label: "In the last", Hint: "2h"})
}

// filter reads the form. A field that it does not know is an error, since to
// ignore one would widen an action.
func (v *visit) filter(kind Kind, others ...string) (Filter, filterForm, error) {
	form := filterForm{Fields: filterFields(kind), Values: url.Values{}}
	for i, field := range form.Fields {
		if value := v.form.Get(field.Name); value != "" {
			form.Fields[i].Value = value
			form.Values.Set(field.Name, value)
		}
		others = append(others, field.Name)
	}
	for name := range v.form {
		if name != "ref" && !slices.Contains(others, name) {
			return Filter{}, form, fmt.Errorf("%w: this page has no field %q", ErrInvalid, name)
		}
	}
	get := form.Values.Get
	filter := Filter{
		Refs: v.form["ref"], Consumer: get("consumer"), Key: get("key"), State: get("state"), Reason: get("reason"),
		Subject: get("subject"), Name: get("name"), Stream: get("stream"), Error: get("error"),
	}
	if scope := get("scope"); scope != "" {
		filter.Scope = &scope
	}
	within, err := v.duration("within")
	if within > 0 {
		filter.Since = time.Now().Add(-within)
	}
	return filter, form, err
}

func (v *visit) duration(name string) (time.Duration, error) {
	value := strings.TrimSpace(v.form.Get(name))
	if value == "" {
		return 0, nil
	}
	d, err := time.ParseDuration(value)
	if err != nil || d <= 0 {
		return 0, fmt.Errorf("%w: %q is not a length of time such as 90s, 15m or 2h", ErrInvalid, value)
	}
	return d, nil
}

// pager links to the first and the next page, where they are others.
type pager struct{ First, Next string }

func (v *visit) pager(form filterForm, next string) (p pager) {
	if v.form.Get("after") != "" {
		p.First = linkWith(v.page, form.Values)
	}
	if next != "" {
		p.Next = linkWith(v.page, form.Values, "after", next)
	}
	return p
}

type listPage struct {
	Kind    Kind
	Filter  filterForm
	Rows    []listRow
	Pager   pager
	Actions []Action // that apply to any row
}

// listRow is a task, an effect or a message.
type listRow struct {
	Target
	Error   string
	Tries   int
	At      time.Time
	Actions []Action
}

// ID is the ref without its version, so that a link outlives a change.
func (r listRow) ID() string {
	id, _, _ := strings.Cut(r.Ref, "@")
	return id
}

func (v *visit) list(ctx context.Context, kind Kind) error {
	filter, form, err := v.filter(kind, "after")
	if err != nil {
		return err
	}
	cards, next, err := v.records(ctx, kind, filter)
	if err != nil {
		return err
	}
	title := map[Kind]string{KindTask: "Tasks", KindEffect: "Effects", KindMessage: "Outbox"}[kind]
	page := &listPage{Kind: kind, Filter: form, Rows: cards.rows(), Pager: v.pager(form, next)}
	if len(filter.Refs) > 0 {
		if len(page.Rows) == 0 {
			return &consoleError{http.StatusNotFound, "This " + string(kind) + " is no longer here. Search for its key to see what became of it."}
		}
		return v.render(http.StatusOK, title, "record", consoleView{List: page, Records: cards})
	}
	for _, row := range page.Rows {
		for _, action := range row.Actions {
			if !v.access.ReadOnly && !slices.Contains(page.Actions, action) {
				page.Actions = append(page.Actions, action)
			}
		}
	}
	return v.render(http.StatusOK, title, "list", consoleView{List: page})
}

func (v *visit) records(ctx context.Context, kind Kind, filter Filter) (recordCards, string, error) {
	page := Page{After: v.form.Get("after")}
	switch kind {
	case KindTask:
		list, err := v.admin.Tasks(ctx, filter, page)
		return recordCards{Tasks: list.Items}, list.Next, err
	case KindEffect:
		list, err := v.admin.Effects(ctx, filter, page)
		return recordCards{Effects: list.Items}, list.Next, err
	default:
		list, err := v.admin.Messages(ctx, filter, page)
		return recordCards{Messages: list.Items}, list.Next, err
	}
}

func (c recordCards) rows() (rows []listRow) {
	for _, t := range c.Tasks {
		target := Target{Ref: t.Ref, Consumer: t.Consumer, Scope: t.Scope, Key: t.Key, What: t.Subject, State: t.State, Reason: t.Reason}
		rows = append(rows, listRow{target, t.Error, t.Attempts, t.CreatedAt, t.Actions})
	}
	for _, e := range c.Effects {
		target := Target{Ref: e.Ref, Consumer: e.Consumer, Scope: e.Scope, Key: e.Key, What: e.Name + " " + e.Label, State: e.State, Reason: e.Reason}
		rows = append(rows, listRow{target, e.Error, e.Attempt, e.CreatedAt, e.Actions})
	}
	for _, m := range c.Messages {
		target := Target{Ref: m.Ref, Consumer: m.Consumer, Scope: m.Scope, Key: m.Key, What: m.Subject, State: m.State, Reason: m.Reason}
		rows = append(rows, listRow{target, m.Error, m.Failures, m.CreatedAt, m.Actions})
	}
	return rows
}

type auditPage struct {
	Filter  filterForm
	Entries []AuditEntry
	Pager   pager
}

func (v *visit) audit(ctx context.Context) error {
	filter, form, err := v.filter("", "after")
	if err != nil {
		return err
	}
	list, err := v.admin.Audit(ctx, filter, Page{After: v.form.Get("after")})
	if err != nil {
		return err
	}
	return v.render(http.StatusOK, "Audit", "audit", consoleView{Audit: &auditPage{form, list.Items, v.pager(form, list.Next)}})
}
