package admin

import (
	"context"
	"crypto/rand"
	"net/http"
	"slices"
	"strings"

	"github.com/semel/semel/internal/console"
	"github.com/semel/semel/internal/kit/text"
	"github.com/semel/semel/internal/schema"
	"github.com/semel/semel/tasks"
)

type waitingPage struct {
	Filter console.FilterForm
	Tasks  []Task
	Pager  console.Pager
}

// waiting lists who waits for what.
func (v *visit) waiting(ctx context.Context) error {
	fields := slices.DeleteFunc(filterFields(KindTask), func(f console.FilterField) bool {
		return slices.Contains([]string{"state", "reason", "error"}, f.Name)
	})
	filter, form, err := v.filterBy(fields, "after")
	if err != nil {
		return err
	}
	filter.State = string(schema.Waiting)
	list, err := v.admin.Tasks(ctx, filter, Page{After: v.Form.Get("after")})
	if err != nil {
		return err
	}
	return v.Render(http.StatusOK, "Waiting", "waiting", &consoleView{Waiting: &waitingPage{form, list.Items, v.Pager(form, list.Next)}})
}

// sendPage is the form for a signal or a cancel, and then its receipt.
type sendPage struct {
	Action, Scope, Key      string
	Name, ID, Payload, Note string
	Phase                   tasks.Phase
	Receipt, Meaning        string
	Standing                []StandingCall
}

func (v *visit) readSendPage(action string) (*sendPage, error) {
	get := v.Form.Get
	_, err := v.ReadFilter(nil, "action", "scope", "key", "name", "id", "payload", "note", "standing")
	return &sendPage{
		Action: action, Scope: get("scope"), Key: get("key"),
		Name: get("name"), ID: get("id"), Payload: strings.TrimSpace(get("payload")), Note: strings.TrimSpace(get("note")),
	}, err
}

func (a *Admin) consoleSendForm(action string) console.Page {
	return a.consolePage(func(v *visit, ctx context.Context) error {
		if err := v.MayAct(); err != nil {
			return err
		}
		page, err := v.readSendPage(action)
		if err != nil {
			return err
		}
		if err := checkAddress(page.Scope, page.Key); err != nil {
			return err
		}
		switch action {
		case auditSend:
			page.ID = "console-" + rand.Text() // A form that is posted twice sends one message.
		case auditSignal:
			page.ID, err = idForOpenRound(ctx, a.db, page.Scope, page.Key, text.Safe(page.Name))
		}
		if err != nil {
			return err
		}
		return v.showSendForm(ctx, page, nil)
	})
}

// showSendForm keeps what the visitor typed, if that was refused.
func (v *visit) showSendForm(ctx context.Context, page *sendPage, refused error) error {
	state, err := v.admin.State(ctx, page.Scope, page.Key)
	if err != nil {
		return err
	}
	page.Phase = state.Phase
	if page.Action == auditCancel {
		preview, err := v.admin.PreviewCancel(ctx, page.Scope, page.Key)
		if err != nil {
			return err
		}
		page.Standing = preview.Standing
	}
	unfinished, err := v.admin.Tasks(ctx, Filter{Scope: &page.Scope, Key: page.Key}, Page{})
	if err != nil {
		return err
	}
	status, view := http.StatusOK, &consoleView{Send: page, Records: recordCards{Tasks: unfinished.Items}}
	if refused != nil {
		status, view.Problem = v.StatusOf(refused), refused.Error()
	}
	return v.Render(status, console.WordingOf(page.Action).Verb, "send", view)
}

// send takes the posted form of a signal or a cancel.
func (v *visit) send(ctx context.Context) error {
	page, err := v.readSendPage(v.Form.Get("action"))
	if err != nil {
		return err
	}
	var receipt tasks.Receipt
	request := SignalRequest{
		Scope: page.Scope, Key: page.Key, Name: page.Name, ID: page.ID, Payload: []byte(page.Payload), Actor: v.Access.Actor, Note: page.Note,
	}
	switch page.Action {
	case auditSignal:
		receipt, err = v.admin.Signal(ctx, request)
	case auditSend:
		receipt, err = v.admin.Send(ctx, request)
	default:
		shown := new(CancelPreview)
		for reference := range strings.FieldsSeq(v.Form.Get("standing")) {
			shown.Standing = append(shown.Standing, StandingCall{Reference: reference})
		}
		receipt, err = v.admin.Cancel(ctx, CancelRequest{Preview: shown, Scope: page.Scope, Key: page.Key, Reason: page.Note, Actor: v.Access.Actor})
	}
	if err != nil {
		return v.showSendForm(ctx, page, err)
	}
	page.Receipt = string(receipt.Status)
	page.Meaning = text.ReceiptMeaning(page.Action, page.Receipt, receipt.HandedOn, receipt.Committed, receipt.WaitOpen)
	return v.Render(http.StatusOK, console.WordingOf(page.Action).Verb+": "+page.Receipt, "receipt", &consoleView{Send: page})
}

// shownWaits is a task's waits, with links to answer them if the visitor may act.
type shownWaits struct {
	Task
	MayAnswer bool
}

// WaitsOf is what the template "waits" takes.
func (v consoleView) WaitsOf(t Task) shownWaits {
	return shownWaits{t, !v.ReadOnly && v.Send == nil}
}

// Unlisted is how many of a wait's open children are not in its Children.
func (shownWaits) Unlisted(w Wait) int { return w.OpenChildren - len(w.Children) }
