package admin

import (
	"context"
	"errors"
	"log/slog"
	"net/http"

	"github.com/semel/semel/internal/console"
	"github.com/semel/semel/internal/kit/redact"
)

// ConsoleConfig says who may use a console, and under which names.
type ConsoleConfig struct {
	// Authorize is required, and is asked about every request. An error refuses
	// the request with status 403. It is logged, and the visitor does not see it.
	Authorize func(*http.Request) (Access, error)
	// Hosts are the names in the Host header that the console answers to, without
	// a port. Loopback, and the IP address that a request arrived at, need not be
	// listed. Any other name is refused, or a hostile site could point its own
	// name at this server.
	Hosts []string
	// Logger gets refusals and failures. Default: slog.Default().
	Logger *slog.Logger
}

// Access is what one visitor of the console may do.
type Access struct {
	// Actor names the visitor in the audit. Without one, access is read-only.
	Actor string
	// ReadOnly hides the actions and refuses them. Payloads are still shown.
	ReadOnly bool
}

// Console returns the web console. Its links are relative, so it can be mounted
// at any path that ends in a slash, with or without [http.StripPrefix].
func (a *Admin) Console(config ConsoleConfig) (http.Handler, error) {
	if config.Authorize == nil {
		return nil, errors.New("semel: admin.ConsoleConfig.Authorize is required: the console shows payloads and settles tasks")
	}
	return console.New(console.Config{
		Authorize: func(r *http.Request) (console.Access, error) {
			access, err := config.Authorize(r)
			return console.Access(access), err
		},
		Hosts:   config.Hosts,
		Logger:  redact.Logger(config.Logger),
		Remedy:  Remedy,
		Invalid: ErrInvalid,
		Act:     a.consolePage((*visit).act),
		Pages: map[string]console.Page{
			"":          a.consolePage((*visit).overview),
			"tasks":     a.consoleList(KindTask),
			"waiting":   a.consolePage((*visit).waiting),
			"tree":      a.consolePage((*visit).tree),
			"signal":    a.consoleSendForm(auditSignal),
			"send":      a.consoleSendForm(auditSend),
			"cancel":    a.consoleSendForm(auditCancel),
			"effects":   a.consoleList(KindEffect),
			"messages":  a.consoleList(KindMessage),
			"schedules": a.consolePage((*visit).schedules),
			"schedule":  a.consolePage((*visit).schedule),
			"pauses":    a.consolePage((*visit).pauses),
			"audit":     a.consolePage((*visit).audit),
			"doctor":    a.consolePage((*visit).doctor),
			"key":       a.consolePage((*visit).key),
			"confirm":   a.consolePage((*visit).confirm),
		},
	})
}

// visit fetches the records for one page of the console.
type visit struct {
	*console.Visit
	admin *Admin
}

func (a *Admin) consolePage(fetch func(*visit, context.Context) error) console.Page {
	return func(ctx context.Context, v *console.Visit) error { return fetch(&visit{v, a}, ctx) }
}

func (a *Admin) consoleList(kind Kind) console.Page {
	return a.consolePage(func(v *visit, ctx context.Context) error { return v.list(ctx, kind) })
}

// consoleView is what the templates get. A page fills in its own part.
type consoleView struct {
	console.Frame

	Overview  *overviewPage
	List      *listPage
	Audit     *auditPage
	Key       *keyPage
	Act       *actPage
	Waiting   *waitingPage
	Send      *sendPage
	Tree      *treePage
	Schedules *schedulesPage
	Schedule  *schedulePage
	Pauses    *pausesPage
	Pause     *pausePage
	Findings  []Finding
	// Records are shown in full, with their actions.
	Records recordCards
}

type recordCards struct {
	Tasks    []Task
	Effects  []Effect
	Messages []Message
}

// actionButtons leads from one record to the confirmation of each action.
type actionButtons struct {
	Ref     string
	Actions []Action
}

// Buttons is empty for a visitor who may not act, and beside a form that acts.
func (v consoleView) Buttons(ref string, actions []Action) actionButtons {
	if v.ReadOnly || v.Send != nil {
		return actionButtons{}
	}
	return actionButtons{ref, actions}
}
