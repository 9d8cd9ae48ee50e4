package admin

import (
	"context"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/semel/semel/internal/console"
)

// filterFields are those that apply to a kind. The audit has no kind.
func filterFields(kind Kind) []console.FilterField {
	fields := []console.FilterField{{Name: "consumer", Label: "Consumer"}, {Name: "scope", Label: "Scope"}, {Name: "key", Label: "Key"}}
	state := console.FilterField{Name: "state", Label: "State", Options: states(kind)}
	subject := console.FilterField{Name: "subject", Label: "Subject", Hint: "orders.>"}
	if kind != "" {
		fields = append(fields, console.FilterField{Name: "root", Label: "Root key"})
	}
	switch kind {
	case KindTask:
		fields = append(fields, subject, state)
	case KindEffect:
		fields = append(fields, console.FilterField{Name: "name", Label: "Name"}, state)
	case KindMessage:
		fields = append(fields, subject, console.FilterField{Name: "stream", Label: "Stream, if sent"}, state)
	default:
		return fields
	}
	return append(fields, console.FilterField{Name: "reason", Label: "Reason", Options: Reasons()}, console.FilterField{Name: "error", Label: "Error contains"},
		console.FilterField{Name: "within", Label: "In the last", Hint: "2h"})
}

func (v *visit) filter(kind Kind, others ...string) (Filter, console.FilterForm, error) {
	return v.filterBy(filterFields(kind), others...)
}

func (v *visit) filterBy(fields []console.FilterField, others ...string) (Filter, console.FilterForm, error) {
	form, err := v.ReadFilter(fields, append(others, "ref")...)
	if err != nil {
		return Filter{}, form, err
	}
	get := form.Values.Get
	filter := Filter{
		Refs: v.Form["ref"], Consumer: get("consumer"), Key: get("key"), Root: get("root"), State: get("state"), Reason: get("reason"),
		Subject: get("subject"), Name: get("name"), Stream: get("stream"), Error: get("error"),
	}
	if scope := get("scope"); scope != "" {
		filter.Scope = &scope
	}
	within, err := v.Duration("within")
	if within > 0 {
		filter.Since = time.Now().Add(-within)
	}
	return filter, form, err
}

type listPage struct {
	Kind    Kind
	Filter  console.FilterForm
	Rows    []summary
	Pager   console.Pager
	Actions []Action // that apply to any row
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
	page := &listPage{Kind: kind, Filter: form, Rows: cards.rows(), Pager: v.Pager(form, next)}
	if len(filter.Refs) > 0 {
		if len(page.Rows) == 0 {
			return console.Refuse(http.StatusNotFound, "This "+string(kind)+" is no longer here. Search for its key to see what became of it.")
		}
		return v.Render(http.StatusOK, title, "record", &consoleView{List: page, Records: cards})
	}
	for _, row := range page.Rows {
		for _, action := range row.Actions {
			if !v.Access.ReadOnly && !slices.Contains(page.Actions, action) {
				page.Actions = append(page.Actions, action)
			}
		}
	}
	return v.Render(http.StatusOK, title, "list", &consoleView{List: page})
}

func (v *visit) records(ctx context.Context, kind Kind, filter Filter) (recordCards, string, error) {
	page := Page{After: v.Form.Get("after")}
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

func (c recordCards) rows() (rows []summary) {
	for _, t := range c.Tasks {
		t.Error = errorOrWaits(t)
		rows = append(rows, t.summary())
	}
	for _, e := range c.Effects {
		row := e.summary()
		// A gateway's or a proxy's effect has its consumer's name. That is long, and would hide the label, which names the tool.
		if e.Name == e.Consumer {
			row.What = e.Label
		}
		rows = append(rows, row)
	}
	for _, m := range c.Messages {
		rows = append(rows, m.summary())
	}
	return rows
}

func errorOrWaits(t Task) string {
	if t.Behind != nil && t.Error == "" {
		return "Behind " + t.Behind.String() + "."
	}
	if t.State != "waiting" || len(t.Waits) == 0 {
		return t.Error
	}
	var lines []string
	for _, w := range t.Waits {
		lines = append(lines, "Waits for "+w.String()+".")
	}
	return strings.Join(lines, " ")
}

type auditPage struct {
	Filter  console.FilterForm
	Entries []AuditEntry
	Pager   console.Pager
}

func (v *visit) audit(ctx context.Context) error {
	filter, form, err := v.filter("", "after")
	if err != nil {
		return err
	}
	list, err := v.admin.Audit(ctx, filter, Page{After: v.Form.Get("after")})
	if err != nil {
		return err
	}
	return v.Render(http.StatusOK, "Audit", "audit", &consoleView{Audit: &auditPage{form, list.Items, v.Pager(form, list.Next)}})
}
