package admin

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strings"
	"time"
)

const (
	// shownTargets is the most targets that a page lists.
	shownTargets = 50
	maxFormBytes = 1 << 20
)

// actionWording is how the console speaks of an action.
type actionWording struct {
	Verb, Past, Meaning string
	// Final marks what cannot be taken back.
	Final bool
}

func wordingOf(action Action) actionWording {
	return map[Action]actionWording{
		Redrive:       {"Redrive", "redriven", "The task runs again, with fresh attempts. Effects that are done are replayed, not repeated.", false},
		Discard:       {"Discard", "discarded", "The task is given up for good. Its effects are not undone.", true},
		Abandon:       {"Abandon", "abandoned", "The task is given up for good, and its worker undoes the effects that it made.", true},
		ResolveDone:   {"Resolve as done", "resolved as done", "You found the call at the provider. It is never made again, and the task goes on with the output below.", true},
		ResolveAbsent: {"Resolve as absent", "resolved as absent", "You made sure that the provider did nothing. The call is made again: if you are wrong, it happens twice.", true},
		Approve:       {"Approve", "approved", "The call is meant, though it resembles an earlier one. It is made.", true},
		Reject:        {"Reject", "rejected", "The call repeats an earlier one. It is never made, and its handler gets an error with your note.", true},
		Retry:         {"Retry", "retried", "A relay tries to send the message now.", false},
		Drop:          {"Drop", "dropped", "The message is never sent, and those behind it in its ordering key go on.", true},
		Republish:     {"Republish", "republished", "A message that the broker has lost is sent again. One that it still has is skipped.", false},
	}[action]
}

type actPage struct {
	*Result
	Noun string
	// Shown is the first targets, those that were skipped before the others.
	Shown  []Target
	Hidden int
	Filter filterForm
	// Carried is what the confirmation posts, besides the operator's own words.
	Carried     url.Values
	Done, Total int
}

func newActPage(result *Result, form filterForm) *actPage {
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
func (v *visit) request(others ...string) (Request, filterForm, error) {
	action := Action(v.form.Get("action"))
	if action.Kind() == "" {
		return Request{}, filterForm{}, fmt.Errorf("%w: there is no action %q", ErrInvalid, action)
	}
	filter, form, err := v.filter(action.Kind(), append(others, "action")...)
	return Request{Action: action, Filter: filter, All: len(filter.Refs) == 0 && len(form.Values) == 0, Actor: v.access.Actor}, form, err
}

func (v *visit) mayAct() error {
	if v.access.ReadOnly {
		return &consoleError{http.StatusForbidden, "Your access to this console is read-only."}
	}
	return nil
}

// confirm shows a dry run. Its form acts on no more than that: on the same
// versions of the records that were picked, or else on what matched by then.
func (v *visit) confirm(ctx context.Context) error {
	if err := v.mayAct(); err != nil {
		return err
	}
	request, form, err := v.request()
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
	if len(request.Filter.Refs) == 0 {
		page.Carried.Set("before", result.At.Format(time.RFC3339Nano))
	} else {
		for _, target := range result.Targets {
			if target.Skipped == "" {
				page.Carried.Add("ref", target.Ref)
			}
		}
	}
	return v.render(http.StatusOK, wordingOf(request.Action).Verb, "confirm", consoleView{Act: page})
}

func (v *visit) act() error {
	if err := v.allow(http.MethodPost); err != nil {
		return err
	}
	if err := v.mayAct(); err != nil {
		return err
	}
	request, form, err := v.confirmed()
	if err != nil {
		return err
	}
	title := wordingOf(request.Action).Verb
	request.Progress = func(done, total int) {
		if done < total && v.send(http.StatusOK, title, consoleView{Act: &actPage{Done: done, Total: total}}, "progress") == nil {
			_ = http.NewResponseController(v.w).Flush() // Behind a buffer the result still comes.
		}
	}
	result, err := v.admin.Do(v.r.Context(), request)
	if result == nil || err != nil && result.Applied == 0 {
		return err
	}
	status, view := http.StatusOK, consoleView{Act: newActPage(result, form)}
	if err != nil {
		status, view.Problem = v.statusOf(err), err.Error()
	}
	return v.render(status, title, "result", view)
}

// confirmed reads what the confirmation posted.
func (v *visit) confirmed() (request Request, form filterForm, err error) {
	v.r.Body = http.MaxBytesReader(v.w, v.r.Body, maxFormBytes)
	if err := v.r.ParseForm(); err != nil {
		if _, ok := errors.AsType[*http.MaxBytesError](err); ok {
			return request, form, &consoleError{http.StatusRequestEntityTooLarge, "The form is larger than 1 MiB. Nothing was changed."}
		}
		return request, form, fmt.Errorf("%w: %w", ErrInvalid, err)
	}
	v.form = v.r.PostForm
	if request, form, err = v.request("before", "note", "output", "spread"); err != nil {
		return request, form, err
	}
	if len(request.Filter.Refs) == 0 {
		if request.Filter.Before, err = time.Parse(time.RFC3339Nano, v.form.Get("before")); err != nil {
			return request, form, fmt.Errorf("%w: an action on a filter needs the time of its confirmation page", ErrInvalid)
		}
	}
	request.Note = strings.TrimSpace(v.form.Get("note"))
	if output := strings.TrimSpace(v.form.Get("output")); output != "" {
		request.Output = []byte(output)
	}
	request.Spread, err = v.duration("spread")
	return request, form, err
}
