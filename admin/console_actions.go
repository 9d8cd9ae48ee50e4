package admin

import (
	"context"
	"fmt"
	"maps"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/semel/semel/internal/console"
)

// shownTargets is the most targets that a page lists.
const shownTargets = 50

type actPage struct {
	*Result
	Noun string
	// Shown is the first targets, those that were skipped before the others.
	Shown  []Target
	Hidden int
	Filter console.FilterForm
	// Carried is what the confirmation posts, besides the operator's own words.
	Carried url.Values
	// Asked is the action and its selection, for another dry run from the step From.
	Asked       url.Values
	From        string
	Done, Total int
}

func newActPage(result *Result, form console.FilterForm) *actPage {
	page := &actPage{Result: result, Noun: string(result.Action.Kind()), Filter: form}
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
	filter, form, err := v.filter(action.Kind(), append(others, "action")...)
	return Request{
		Action: action, Filter: filter, All: len(filter.Refs) == 0 && len(form.Values) == 0, From: v.Form.Get("from"), Actor: v.Access.Actor,
	}, form, err
}

// confirm shows a dry run. Its form acts on no more than that: on the same
// versions of the records that were picked, or else on what matched by then.
func (v *visit) confirm(ctx context.Context) error {
	if err := v.MayAct(); err != nil {
		return err
	}
	request, form, err := v.request("from")
	if err != nil {
		return err
	}
	request.DryRun = true
	result, err := v.admin.Do(ctx, request)
	if err != nil {
		return err
	}
	page := newActPage(result, form)
	page.Carried = url.Values{"action": {string(request.Action)}}
	for name, values := range form.Values {
		page.Carried[name] = values
	}
	page.Asked, page.From = maps.Clone(page.Carried), request.From
	page.Asked["ref"] = request.Filter.Refs
	if request.From != "" {
		page.Carried.Set("from", request.From)
	}
	if len(request.Filter.Refs) == 0 {
		page.Carried.Set("before", result.At.Format(time.RFC3339Nano))
	} else {
		for _, target := range result.Targets {
			if target.Skipped == "" {
				page.Carried.Add("ref", target.Ref)
			}
		}
	}
	return v.Render(http.StatusOK, console.WordingOf(string(request.Action)).Verb, "confirm", &consoleView{Act: page})
}

func (v *visit) act(ctx context.Context) error {
	if action := v.Form.Get("action"); action == auditSignal || action == auditSend || action == auditCancel {
		return v.send(ctx)
	}
	request, form, err := v.confirmed()
	if err != nil {
		return err
	}
	title := console.WordingOf(string(request.Action)).Verb
	request.Progress = func(done, total int) {
		if done < total {
			v.Progress(title, "progress", &consoleView{Act: &actPage{Done: done, Total: total}})
		}
	}
	result, err := v.admin.Do(ctx, request)
	if result == nil || err != nil && result.Applied == 0 {
		return err
	}
	status, view := http.StatusOK, &consoleView{Act: newActPage(result, form)}
	if err != nil {
		status, view.Problem = v.StatusOf(err), err.Error()
	}
	return v.Render(status, title, "result", view)
}

// confirmed reads what the confirmation posted.
func (v *visit) confirmed() (request Request, form console.FilterForm, err error) {
	if request, form, err = v.request("before", "note", "output", "spread", "from"); err != nil {
		return request, form, err
	}
	if len(request.Filter.Refs) == 0 {
		if request.Filter.Before, err = time.Parse(time.RFC3339Nano, v.Form.Get("before")); err != nil {
			return request, form, fmt.Errorf("%w: an action on a filter needs the time of its confirmation page", ErrInvalid)
		}
	}
	request.Note = strings.TrimSpace(v.Form.Get("note"))
	if output := strings.TrimSpace(v.Form.Get("output")); output != "" {
		request.Output = []byte(output)
	}
	request.Spread, err = v.Duration("spread")
	return request, form, err
}
