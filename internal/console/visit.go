package console

import (
	"errors"
	"net/http"
	"net/url"
	"slices"
	"strings"

	"github.com/semel/semel/internal/kit/redact"
)

// Visit is one request that has passed the guards.
type Visit struct {
	// Form is the query, or the form that was posted.
	Form   url.Values
	Access Access

	server *server
	w      http.ResponseWriter
	r      *http.Request
	page   string
	begun  bool // the top of the page has been sent
}

// MayAct refuses a visitor whose access is read-only.
func (v *Visit) MayAct() error {
	if v.Access.ReadOnly {
		return &refusal{http.StatusForbidden, "Your access to this console is read-only."}
	}
	return nil
}

func (v *Visit) allow(methods ...string) error {
	if slices.Contains(methods, v.r.Method) {
		return nil
	}
	v.w.Header().Set("Allow", strings.Join(methods, ", "))
	return &refusal{http.StatusMethodNotAllowed, "This page takes only " + methods[0] + "."}
}

// Redirect keeps the address relative. [http.Redirect] would resolve it against
// a path that may have lost its prefix.
func (v *Visit) Redirect(to string) error {
	v.w.Header().Set("Location", to)
	v.w.WriteHeader(http.StatusSeeOther)
	return nil
}

// refusal is a refusal, worded for the visitor.
type refusal struct {
	status  int
	message string
}

func (e *refusal) Error() string { return e.message }

// StatusOf is the HTTP status for an error. It logs those that are the server's.
func (v *Visit) StatusOf(err error) int {
	if refused, ok := errors.AsType[*refusal](err); ok {
		return refused.status
	}
	if errors.Is(err, v.server.Invalid) {
		return http.StatusBadRequest
	}
	if v.r.Context().Err() == nil {
		v.server.Logger.ErrorContext(v.r.Context(), "semel: console page failed", "page", v.page, "error", err)
	}
	return http.StatusInternalServerError
}

// Refuse is an error that the visitor sees with this status.
func Refuse(status int, message string) error { return &refusal{status, message} }

func (v *Visit) fail(err error) {
	status := v.StatusOf(err)
	if v.Render(status, http.StatusText(status), "error", &Frame{Problem: redact.Text(err.Error())}) != nil {
		http.Error(v.w, http.StatusText(status), status)
	}
}
