package semel_test

import (
	"errors"
	"fmt"
	"io"
	"net/url"
	"testing"
	"time"

	"github.com/semel/semel"
)

func TestClassify(t *testing.T) {
	definite, permanent, unknown := semel.Definite(io.EOF), semel.Permanent(io.EOF), semel.Unknown(io.EOF)
	for name, c := range map[string]struct {
		err   error
		class semel.Class
		wait  time.Duration
	}{
		"nil":                  {nil, semel.Unclassified, 0},
		"plain":                {io.EOF, semel.Unclassified, 0},
		"snooze":               {semel.Snooze(time.Hour), semel.ClassSnooze, time.Hour},
		"abandon":              {semel.Abandon(io.EOF), semel.ClassAbandon, 0},
		"negative wait":        {semel.RetryAfter(-1, io.EOF), semel.ClassDefinite, 0},
		"wrapped":              {fmt.Errorf("a: %w", &url.Error{Err: permanent}), semel.ClassPermanent, 0},
		"outermost counts":     {semel.Definite(unknown), semel.ClassDefinite, 0},
		"joined and agreed":    {errors.Join(semel.RetryAfter(2, io.EOF), definite, semel.RetryAfter(1, io.EOF)), semel.ClassDefinite, 2},
		"joined and not":       {errors.Join(definite, permanent, permanent), semel.Unclassified, 0},
		"joined with no mark":  {errors.Join(io.EOF, definite), semel.Unclassified, 0},
		"joined with unknown":  {errors.Join(definite, errors.Join(permanent, unknown)), semel.ClassUnknown, 0},
		"wrapped with unknown": {fmt.Errorf("%w: %w", io.EOF, unknown), semel.ClassUnknown, 0},
	} {
		if class, wait := semel.Classify(c.err); class != c.class || wait != c.wait {
			t.Errorf("%s: got class %d and wait %s, want %d and %s", name, class, wait, c.class, c.wait)
		}
	}
}

func TestMarksKeepTheError(t *testing.T) {
	retryAfter := func(err error) error { return semel.RetryAfter(time.Second, err) }
	for i, mark := range []func(error) error{semel.Definite, semel.Permanent, semel.Unknown, semel.Abandon, retryAfter} {
		if err := mark(io.EOF); mark(nil) != nil || !errors.Is(err, io.EOF) || err.Error() != io.EOF.Error() {
			t.Errorf("mark %d gives %v for nil and %v for EOF", i, mark(nil), err)
		}
	}
}
