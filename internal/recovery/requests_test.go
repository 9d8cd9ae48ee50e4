package recovery_test

import (
	"context"
	"errors"
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"github.com/semel/semel"
	"github.com/semel/semel/dedupe/httpkey"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/internal/journal"
	"github.com/semel/semel/internal/testing/testenv"
)

func TestRequestThatIsRetriedAfterARestoreIsChargedOnce(t *testing.T) {
	r := newRig(t)
	charge := r.bank.withLookup()
	charge.Timeout = 4 * time.Minute
	ledger, err := effect.NewLedger(effect.Config{Pool: r.Pool, Name: "script", Logger: testenv.Logger(t)})
	check(t, err)
	script := func(e *effect.Effect[int, string], key string) error {
		_, err := e.Do(ledger.Context(semel.WithKey(t.Context(), key)), "card", 1)
		return err
	}
	middleware, err := httpkey.New(httpkey.Config{Pool: r.Pool, Name: "web", Scope: func(*http.Request) (string, error) { return "ann", nil }, Logger: testenv.Logger(t)})
	check(t, err)
	handler := middleware.Wrap(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		plan, err := effect.Memo(req.Context(), "plan", func(context.Context) (int, error) { return 1, nil })
		if err == nil {
			_, err = charge.Do(req.Context(), "card", plan)
		}
		if err != nil {
			w.WriteHeader(http.StatusInternalServerError)
		}
	}))
	post := func(key string) int {
		req, response := httptest.NewRequestWithContext(t.Context(), http.MethodPost, "/", nil), httptest.NewRecorder()
		req.Header.Set(semel.HeaderKey, key)
		handler.ServeHTTP(response, req)
		return response.Code
	}
	wantPaid := func(key string, charges int) {
		t.Helper()
		check(t, script(charge, key))
		if status := post(key); status != http.StatusOK {
			t.Fatalf("the request %s got %d", key, status)
		}
		r.wantCharges(charges)
	}

	r.run("kept", 1, 1)
	restore := r.backUp()
	wantPaid("lost", 2)
	r.run("lost", 1, 2)
	restore()
	r.start(nil)
	r.await(1, `SELECT count(*) FROM semel.recovery_losses`)
	if err, status := script(r.bank.blind(), "lost"), post("lost"); !errors.Is(err, journal.ErrCallsStopped) || status != http.StatusServiceUnavailable {
		t.Fatalf("during the alarm, the script got %v and the request %d", err, status)
	}
	r.wantCharges(2)

	r.recover()
	testenv.Eventually(t, "the end of the alarm is read", func() bool { return script(charge, "lost") == nil && post("lost") == http.StatusOK })
	if err := script(charge, "new"); err == nil {
		t.Error("a call was made while a lost one could still take effect")
	}
	r.wantCharges(2)

	r.Exec(`UPDATE semel.recovery_losses SET noticed_at = noticed_at - interval '1 hour'`)
	r.Pool.Reset()
	wantPaid("new", 4)
	check(t, script(r.bank.blind(), "with no lookup"))
	r.wantCharges(5)
}
