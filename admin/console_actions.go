package admin

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strings"

	"github.com/semel/semel/internal/console"
	"github.com/semel/semel/internal/kit/text"
)

const (
	// shownTargets is the most targets that a page lists.
	shownTargets = 50
	// maxConfirmed is the most targets whose refs a confirmation carries.
	maxConfirmed = 100_000
)

type actPage struct {
	*Result
	Noun string
	// Shown is the first targets, those that were skipped before the others.
	Shown  []Target
	Hidden int
	Filter console.FilterForm
	// Picked is set if the records were ticked, and not all that match the filter.
	Picked bool
	// Back leads to where the records were chosen.
	Back string
	// Carried is what the confirmation posts, besides the operator's own words. Typed is those, if they were refused.
	Carried, Typed url.Values
	// Asked is the action and its selection, for another dry run from the step From.
	Asked       url.Values
	From        string
	Done, Total int
}

// Expects describes the output of the one effect that is to be resolved as done.
func (p *actPage) Expects() string {
	i := slices.IndexFunc(p.Targets, func(t Target) bool { return t.Skipped == "" })
	return p.Targets[i].Expects
}

func (v *visit) newActPage(result *Result, form console.FilterForm) *actPage {
	page := &actPage{Result: result, Noun: string(result.Action.Kind()), Filter: form, Picked: v.Form.Has("ref") || v.Form.Has("picked")}
	page.Back = form.Link(page.Noun + "s")
	if len(result.Targets) == 1 && result.Targets[0].Key != "" && v.Form.Has("one") {
		page.Back = console.KeyLink(result.Targets[0].Scope, result.Targets[0].Key)
	}
	for _, skipped := range []bool{true, false} {
		for _, target := range result.Targets {
			// The skipped leave half the room, if there are others.
			if room := shownTargets - len(page.Shown); skipped == (target.Skipped != "") &&
				(skipped && room > min(result.Applied, shownTargets/2) || !skipped && room > 0) {
				page.Shown = append(page.Shown, target)
			}
		}
	}
	page.Hidden = result.Applied + result.Skipped - len(page.Shown)
	return page
}

// request reads the action and what it is to act on.
func (v *visit) request(others ...string) (Request, console.FilterForm, error) {
	action := Action(v.Form.Get("action"))
	if action.Kind() == "" {
		return Request{}, console.FilterForm{}, fmt.Errorf("%w: there is no action %q", ErrInvalid, action)
	}
	filter, form, err := v.filter(action.Kind(), append(others, "action", "from", "one")...)
	return Request{
		Action: action, Filter: filter, All: len(filter.Refs) == 0 && len(form.Values) == 0, From: v.Form.Get("from"), Actor: v.Access.Actor,
	}, form, err
}

func (v *visit) confirm(ctx context.Context) error {
	if err := v.MayAct(); err != nil {
		return err
	}
	request, form, err := v.request()
	if err != nil {
		return err
	}
	return v.showDryRun(ctx, request, form, nil)
}

// showDryRun has a form that acts on the very records that it counts, in the same versions.
func (v *visit) showDryRun(ctx context.Context, request Request, form console.FilterForm, refused error) error {
	request.DryRun, request.outputToCome, request.Output, request.Note = true, true, nil, ""
	result, err := v.admin.Do(ctx, request)
	if err != nil {
		return err
	}
	if result.Applied > maxConfirmed {
		return invalid("%d records match, and the console confirms at most %d at once; narrow the filter, or use the semel command", result.Applied, maxConfirmed)
	}
	page := v.newActPage(result, form)
	page.Carried = maps.Clone(form.Values)
	page.Carried.Set("action", string(request.Action))
	page.Carried["one"] = v.Form["one"]
	page.Asked, page.From = maps.Clone(page.Carried), request.From
	page.Asked["ref"] = request.Filter.Refs
	page.Carried.Set("from", request.From)
	page.Carried.Set("shown", strings.Join(result.bind(Filter{}).Refs, " "))
	if page.Picked {
		page.Carried.Set("picked", "yes")
	}
	status, view := http.StatusOK, &consoleView{Act: page}
	if refused != nil {
		status, view.Problem, page.Typed = v.StatusOf(refused), refused.Error(), v.Form
	}
	return v.Render(status, console.WordingOf(string(request.Action)).Verb, "confirm", view)
}

func (v *visit) act(ctx context.Context) error {
	if isPauseAction(v.Form.Get("action")) {
		return v.changePause(ctx, false)
	}
	if isScheduleAction(v.Form.Get("action")) {
		return v.changeSchedule(ctx)
	}
	if action := v.Form.Get("action"); action == auditSignal || action == auditSend || action == auditCancel {
		return v.send(ctx)
	}
	request, form, err := v.confirmed()
	if err != nil {
		return err
	}
	words := console.WordingOf(string(request.Action))
	request.Progress = func(done, total int) {
		if done < total {
			v.Progress(words.Verb, "progress", &consoleView{Act: &actPage{Done: done, Total: total}})
		}
	}
	var result *Result
	if request.Spread, err = v.Duration("spread"); err == nil {
		result, err = v.admin.Do(ctx, request)
	}
	switch {
	case errors.Is(err, ErrInvalid):
		return v.showDryRun(ctx, request, form, err)
	case result == nil || err != nil && result.Applied == 0:
		return err
	}
	status, view := http.StatusOK, &consoleView{Act: v.newActPage(result, form)}
	if err != nil {
		status, view.Problem = v.StatusOf(err), err.Error()
	}
	title := text.Count(result.Applied, view.Act.Noun) + " " + words.Past
	if result.Skipped > 0 {
		title += fmt.Sprintf(", %d skipped", result.Skipped)
	}
	return v.Render(status, title, "result", view)
}

// confirmed reads what the confirmation posted.
func (v *visit) confirmed() (Request, console.FilterForm, error) {
	request, form, err := v.request("shown", "picked", "note", "output", "spread")
	if err != nil {
		return request, form, err
	}
	request.Preview = &Result{Action: request.Action, DryRun: true}
	for ref := range strings.FieldsSeq(v.Form.Get("shown")) {
		request.Preview.Targets = append(request.Preview.Targets, Target{Ref: ref})
	}
	if len(request.Preview.Targets) == 0 || v.Form.Has("ref") {
		return request, form, invalid("an action takes the records of its confirmation page, and no others")
	}
	request.Filter = Filter{} // An age in it has moved on since.
	request.Note = strings.TrimSpace(v.Form.Get("note"))
	if output := strings.TrimSpace(v.Form.Get("output")); output != "" {
		request.Output = []byte(output)
	}
	return request, form, nil
}
