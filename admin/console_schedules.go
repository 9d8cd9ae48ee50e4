package admin

import (
	"context"
	"net/http"
	"strings"

	"github.com/semel/semel/internal/console"
	"github.com/semel/semel/internal/kit/text"
	"github.com/semel/semel/internal/queue/schedule"
)

type schedulesPage struct {
	Filter console.FilterForm
	Items  []Schedule
	Pager  console.Pager
}

func (v *visit) schedules(ctx context.Context) error {
	form, err := v.ReadFilter([]console.FilterField{{Name: "scope", Label: "Scope"}}, "after")
	if err != nil {
		return err
	}
	var scope *string
	if form.Values.Has("scope") {
		scope = new(form.Values.Get("scope"))
	}
	list, err := v.admin.Schedules(ctx, scope, Page{After: v.Form.Get("after")})
	if err != nil {
		return err
	}
	return v.Render(http.StatusOK, "Schedules", "schedules", &consoleView{Schedules: &schedulesPage{form, list.Items, v.Pager(form, list.Next)}})
}

// schedulePage is one schedule, or the form for a new one.
type schedulePage struct {
	Schedule
	Exists bool
	Note   string
}

// PayloadText is the payload for a form.
func (p schedulePage) PayloadText() string { return string(p.Payload) }

func (v *visit) schedule(ctx context.Context) error {
	if _, err := v.ReadFilter(nil, "scope", "name"); err != nil {
		return err
	}
	if v.Form.Get("name") == "" {
		if err := v.MayAct(); err != nil {
			return err
		}
		return v.showSchedule(schedulePage{Schedule: Schedule{Zone: "UTC", Payload: Data("{}")}}, nil)
	}
	s, err := v.admin.Schedule(ctx, v.Form.Get("scope"), v.Form.Get("name"))
	if err != nil {
		return err
	}
	if s == nil {
		return console.Refuse(http.StatusNotFound, "There is no such schedule.")
	}
	return v.showSchedule(schedulePage{Schedule: *s, Exists: true}, nil)
}

// showSchedule keeps what the visitor typed, if that was refused.
func (v *visit) showSchedule(page schedulePage, refused error) error {
	status, view := http.StatusOK, &consoleView{Schedule: &page}
	if refused != nil {
		status, view.Problem = v.StatusOf(refused), refused.Error()
	}
	return v.Render(status, "Schedule", "schedule", view)
}

func isScheduleAction(action string) bool {
	return action == schedule.ActionSet || action == schedule.ActionDelete
}

// changeSchedule takes the posted form that sets or deletes one.
func (v *visit) changeSchedule(ctx context.Context) error {
	_, err := v.ReadFilter(nil, "action", "scope", "name", "exists", "cron", "zone", "subject", "payload", "latest_only", "overlap", "note")
	if err != nil {
		return err
	}
	typed := func(name string) string { return strings.TrimSpace(v.Form.Get(name)) }
	page := schedulePage{Exists: v.Form.Has("exists"), Note: typed("note"), Schedule: Schedule{
		Scope: v.Form.Get("scope"), Name: v.Form.Get("name"), Cron: typed("cron"), Zone: typed("zone"), Subject: typed("subject"),
		Payload: Data(typed("payload")), LatestOnly: typed("latest_only") != "", Overlap: typed("overlap") != "",
	}}
	if v.Form.Get("action") == schedule.ActionDelete {
		if _, err := v.admin.DeleteSchedule(ctx, page.Scope, page.Name, v.Access.Actor, page.Note); err != nil {
			return err
		}
		return v.Redirect(console.Link("schedules"))
	}
	if err := v.setSchedule(ctx, page); err != nil {
		return v.showSchedule(page, err)
	}
	return v.Redirect(console.Link("schedule", "scope", page.Scope, "name", page.Name))
}

// setSchedule keeps the form for a new schedule from replacing one that the visitor has not seen.
func (v *visit) setSchedule(ctx context.Context, page schedulePage) error {
	other, err := v.admin.Schedule(ctx, page.Scope, page.Name)
	if err != nil {
		return err
	}
	if other != nil && !page.Exists {
		return invalid("the %s exists; open it from the list to change it", text.Schedule(other.Scope, other.Name))
	}
	_, err = v.admin.SetSchedule(ctx, page.Schedule, v.Access.Actor, page.Note)
	return err
}
