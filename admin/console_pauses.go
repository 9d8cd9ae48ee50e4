package admin

import (
	"context"
	"errors"
	"net/http"
	"net/url"
	"strings"

	"github.com/semel/semel/internal/console"
)

type pausesPage struct {
	Paused []Pause
	// Typed is the form for a new pause, if that was refused.
	Typed PauseRequest
}

// pausePage is the dry run of a pause or a resume, or its result.
type pausePage struct {
	*PauseResult
	Action string
	// Carried is what the confirmation posts, besides the note.
	Carried url.Values
}

func isPauseAction(action string) bool { return action == auditPause || action == auditResume }

// pauses lists them, or with an action shows its dry run.
func (v *visit) pauses(ctx context.Context) error {
	if len(v.Form) == 0 {
		return v.showPauses(ctx, PauseRequest{}, nil)
	}
	if err := v.MayAct(); err != nil {
		return err
	}
	return v.changePause(ctx, true)
}

func (v *visit) showPauses(ctx context.Context, typed PauseRequest, refused error) error {
	bounded, cancel := v.admin.bounded(ctx, 1)
	defer cancel()
	paused, err := v.admin.readPaused(bounded)
	if err != nil {
		return v.admin.failed(bounded, "read the pauses", err)
	}
	status, view := http.StatusOK, &consoleView{Pauses: &pausesPage{paused, typed}}
	if refused != nil {
		status, view.Problem = v.StatusOf(refused), refused.Error()
	}
	return v.Render(status, "Pauses", "pauses", view)
}

func (v *visit) changePause(ctx context.Context, dryRun bool) error {
	form, err := v.ReadFilter([]console.FilterField{
		{Name: "action"}, {Name: "consumer"}, {Name: "scope"}, {Name: "subject"}, {Name: "effect"}, {Name: "force"},
	}, "note")
	if err != nil {
		return err
	}
	action := v.Form.Get("action")
	if !isPauseAction(action) {
		return invalid("there is no action %q", action)
	}
	request := PauseRequest{
		Consumer: v.Form.Get("consumer"), Scope: v.Form.Get("scope"), Subject: v.Form.Get("subject"), Effect: v.Form.Get("effect"),
		Force: form.Values.Has("force"), DryRun: dryRun, Actor: v.Access.Actor, Note: strings.TrimSpace(v.Form.Get("note")),
	}
	result, err := v.admin.changePause(ctx, action, request)
	if errors.Is(err, ErrInvalid) {
		return v.showPauses(ctx, request, err)
	}
	if err != nil {
		return err
	}
	return v.Render(http.StatusOK, console.WordingOf(action).Verb, "pause", &consoleView{Pause: &pausePage{result, action, form.Values}})
}
