package console

import (
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/semel/semel/internal/kit/text"
	"github.com/semel/semel/internal/request/httpwait"
)

// FilterForm is a filter as a page shows it and passes it on.
type FilterForm struct {
	Fields []FilterField
	// Values has the fields that are set.
	Values url.Values
}

// FilterField is one input of a filter.
type FilterField struct {
	Name, Label, Hint, Value string
	Options                  []string
}

// Link leads to a page with this filter.
func (f FilterForm) Link(page string) string { return linkWith(page, f.Values) }

// maxFormBytes has room for the refs of the largest confirmation.
const maxFormBytes = 8 << 20

func (v *Visit) readPostedForm() error {
	v.r.Body = http.MaxBytesReader(v.w, v.r.Body, maxFormBytes)
	err := httpwait.ReadWithin(v.w, v.r, httpwait.Patience, v.r.ParseForm)
	if _, tooLarge := errors.AsType[*http.MaxBytesError](err); tooLarge {
		return Refuse(http.StatusRequestEntityTooLarge, "The form is larger than 8 MiB. Nothing was changed.")
	}
	if err != nil {
		return fmt.Errorf("%w: %w", v.server.Invalid, err)
	}
	v.Form = v.r.PostForm
	return nil
}

// namesWithoutSpace are the fields in which space around a value can only have come from pasting it.
var namesWithoutSpace = []string{"consumer", "subject", "stream"}

// ReadFilter fills in the fields from the form, which may also have the others
// that are named. Any other name is an error, since to ignore one would widen an action.
func (v *Visit) ReadFilter(fields []FilterField, others ...string) (FilterForm, error) {
	form := FilterForm{Fields: fields, Values: url.Values{}}
	for i, field := range form.Fields {
		value := v.Form.Get(field.Name)
		if slices.Contains(namesWithoutSpace, field.Name) && strings.TrimSpace(value) != "" {
			value = strings.TrimSpace(value)
		}
		if value != "" {
			form.Fields[i].Value = value
			form.Values.Set(field.Name, value)
		}
		others = append(others, field.Name)
	}
	for name := range v.Form {
		if !slices.Contains(others, name) {
			return form, fmt.Errorf("%w: this page has no field %q", v.server.Invalid, name)
		}
	}
	return form, nil
}

// Duration reads a field that holds a length of time. It is 0 if the field is empty.
func (v *Visit) Duration(name string) (time.Duration, error) {
	value := strings.TrimSpace(v.Form.Get(name))
	if value == "" {
		return 0, nil
	}
	d, err := text.ParseDuration(value)
	if err != nil || d <= 0 {
		return 0, fmt.Errorf("%w: %q is not a length of time such as 90s, 2h or 7d", v.server.Invalid, value)
	}
	return d, nil
}

// Pager links to the first and the next page, where they are others.
type Pager struct{ First, Next string }

// Pager makes the links for a list that goes on at next.
func (v *Visit) Pager(form FilterForm, next string) (p Pager) {
	if v.Form.Get("after") != "" {
		p.First = linkWith(v.page, form.Values)
	}
	if next != "" {
		p.Next = linkWith(v.page, form.Values, "after", next)
	}
	return p
}
