package httpkey_test

import (
	"context"
	"errors"
	"net/http"
	"sync/atomic"
	"testing"

	"github.com/semel/semel"
	"github.com/semel/semel/dedupe/httpkey"
	"github.com/semel/semel/effect"
)

func TestFallbackStandsThroughRepeatedServerErrors(t *testing.T) {
	for name, inMemo := range map[string]bool{"plain": false, "inside a memo": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			var requests, charges atomic.Int32
			charge := effect.Effect[string, string]{Name: "charge", Call: func(_ context.Context, _, provider string) (string, error) {
				if provider == "first" && requests.Load() == 1 {
					return "", semel.Definite(errors.New("status 429"))
				}
				charges.Add(1)
				return provider, nil
			}}
			second := func(ctx context.Context) (string, error) { return charge.Do(ctx, "second", "second") }
			s := serve(t, httpkey.Config{}, func(w http.ResponseWriter, r *http.Request) {
				isBroken := requests.Add(1) < 3
				_, err := charge.Do(r.Context(), "first", "first")
				switch {
				case err != nil && inMemo:
					_, err = effect.Memo(r.Context(), "fall back", second)
				case err != nil:
					_, err = second(r.Context())
				}
				if err != nil || isBroken {
					w.WriteHeader(http.StatusInternalServerError)
				}
			})
			for _, status := range []int{http.StatusInternalServerError, http.StatusInternalServerError, http.StatusOK} {
				s.post("k", "{}").is(t, status, "")
			}
			if got := charges.Load(); got != 1 {
				t.Errorf("got %d charges, want 1", got)
			}
		})
	}
}
