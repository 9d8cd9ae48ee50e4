package httpkey_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"sync/atomic"
	"testing"

	"github.com/semel/semel"
	"github.com/semel/semel/dedupe/httpkey"
	"github.com/semel/semel/effect"
)

// bank counts the calls that took effect. Its first calls fail.
type bank struct{ failures, calls atomic.Int32 }

func (p *bank) effect(name string) effect.Effect[string, string] {
	return effect.Effect[string, string]{Name: name, Call: func(_ context.Context, _, in string) (string, error) {
		if p.failures.Add(-1) >= 0 {
			return "", semel.Definite(errors.New("busy"))
		}
		p.calls.Add(1)
		return name + " " + in, nil
	}}
}

// failingOnce answers its first request with 500, whatever has been done for it.
func failingOnce(t *testing.T, handle func(ctx context.Context, body string) (string, error)) *service {
	var failed atomic.Bool
	return serve(t, httpkey.Config{}, func(w http.ResponseWriter, r *http.Request) {
		result, err := handle(r.Context(), string(must(io.ReadAll(r.Body))))
		if !failed.Swap(true) || err != nil {
			w.WriteHeader(http.StatusInternalServerError)
		}
		fmt.Fprint(w, result)
	})
}

func price(ctx context.Context, item string) (string, error) {
	return effect.Memo(ctx, "price", func(context.Context) (string, error) { return "the price of " + item, nil })
}

func (a answer) says(t *testing.T, body string) {
	t.Helper()
	if a.is(t, http.StatusOK, "").body != body {
		t.Errorf("got %q, want %q", a.body, body)
	}
}

func TestAnEditedRequestDoesNotGetTheMemosOfTheOneThatFailed(t *testing.T) {
	s := failingOnce(t, price)
	s.post("k", "tea").is(t, http.StatusInternalServerError, "")
	s.post("k", "a laptop").says(t, "the price of a laptop")
}

func TestAKeyStaysWithItsContentWhileACallStands(t *testing.T) {
	p := new(bank)
	s := failingOnce(t, func(ctx context.Context, item string) (string, error) {
		cost, _ := price(ctx, item)
		return p.effect("charge").Do(ctx, "pay", cost)
	})
	s.post("k", "tea").is(t, http.StatusInternalServerError, "")
	s.post("k", "a laptop").is(t, http.StatusUnprocessableEntity, "key_reused")
	s.post("k", "tea").says(t, "charge the price of tea")
	if p.calls.Load() != 1 {
		t.Errorf("%d charges", p.calls.Load())
	}
}

func TestARepeatedRequestKeepsToTheFallback(t *testing.T) {
	p := new(bank)
	p.failures.Store(1)
	s := failingOnce(t, func(ctx context.Context, item string) (string, error) {
		if paid, err := p.effect("first").Do(ctx, "pay", item); err == nil {
			return paid, nil
		}
		return p.effect("second").Do(ctx, "pay", item)
	})
	s.post("k", "tea").is(t, http.StatusInternalServerError, "")
	s.post("k", "tea").says(t, "second tea")
}

func TestARepeatedRequestTriesItsLastFailureAgain(t *testing.T) {
	p := new(bank)
	p.failures.Store(1)
	s := failingOnce(t, func(ctx context.Context, item string) (string, error) {
		paid, err := p.effect("charge").Do(ctx, "pay", item)
		_, _ = price(ctx, item) // It goes on, but with no call.
		return paid, err
	})
	s.post("k", "tea").is(t, http.StatusInternalServerError, "")
	s.post("k", "tea").says(t, "charge tea")
}
