package striperefund_test

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"

	"github.com/semel/semel/consumer"
	"github.com/semel/semel/examples/sdks/striperefund"
	"github.com/semel/semel/semeltest"
)

type refund struct {
	ID       string            `json:"id"`
	Metadata map[string]string `json:"metadata"`
}

// standIn keeps Stripe's rule for keys: the first answer to one is stored and replayed,
// even if it is a 500. A 429 comes before that rule.
type standIn struct {
	mu      sync.Mutex
	faults  []string // how the next requests go wrong
	keys    []string
	answers map[string]answer
	refunds []refund
}

type answer struct {
	status int
	body   any
}

func failure(status int) answer {
	return answer{status, map[string]any{"error": map[string]string{"type": "api_error", "message": http.StatusText(status)}}}
}

func (s *standIn) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	s.mu.Lock()
	defer s.mu.Unlock()
	a := answer{http.StatusOK, map[string]any{"object": "list", "data": s.refunds}}
	if r.Method == http.MethodPost {
		a = s.create(r)
	}
	w.WriteHeader(a.status)
	_ = json.NewEncoder(w).Encode(a.body)
}

func (s *standIn) create(r *http.Request) answer {
	key, fault := r.Header.Get("Idempotency-Key"), ""
	s.keys = append(s.keys, key)
	if len(s.faults) > 0 {
		fault, s.faults = s.faults[0], s.faults[1:]
	}
	_, known := s.answers[key]
	switch {
	case fault == "loses the request":
		panic(http.ErrAbortHandler)
	case fault == "429":
		return failure(http.StatusTooManyRequests)
	case known:
	case fault == "400":
		s.answers[key] = failure(http.StatusBadRequest)
	case fault == "500":
		s.answers[key] = failure(http.StatusInternalServerError)
	default:
		made := refund{fmt.Sprint("re_", len(s.refunds)), map[string]string{"semel_reference": r.FormValue("metadata[semel_reference]")}}
		s.refunds, s.answers[key] = append(s.refunds, made), answer{http.StatusOK, made}
	}
	if fault == "loses the reply" {
		panic(http.ErrAbortHandler)
	}
	return s.answers[key]
}

// scenario submits one refund, to a stand-in that has the given faults.
func scenario(t *testing.T, env *semeltest.Env, faults ...string) *standIn {
	stripe := &standIn{faults: faults, answers: map[string]answer{}}
	server := httptest.NewServer(stripe)
	t.Cleanup(server.Close)
	refund := striperefund.Effect(striperefund.NewClient("sk_test_stand_in", server.URL))
	env.Worker("refunds", func(cfg consumer.Config) (*consumer.Worker, error) {
		cfg.MaxAttempts = 4
		w, err := consumer.New(cfg)
		if err == nil {
			consumer.HandleLong(w, "tasks.refund", func(ctx context.Context, task *consumer.LongTask[striperefund.Request]) (striperefund.Receipt, error) {
				return refund.Do(ctx, task.Data.PaymentIntent, task.Data)
			})
		}
		return w, err
	})
	env.Submit("tasks.refund", "k", striperefund.Request{PaymentIntent: "pi_1", Cents: 500})
	return stripe
}

func (s *standIn) summary() string {
	s.mu.Lock()
	defer s.mu.Unlock()
	distinct := map[string]bool{}
	for _, key := range s.keys {
		distinct[key] = true
	}
	return fmt.Sprintf("requests %d, keys %d, refunds %d", len(s.keys), len(distinct), len(s.refunds))
}

func TestARefundIsMadeOnce(t *testing.T) {
	for _, c := range []struct{ fault, want, parked string }{
		{"loses the reply", "requests 1, keys 1, refunds 1", ""},
		{"loses the request", "requests 2, keys 1, refunds 1", ""},
		{"429", "requests 2, keys 1, refunds 1", ""},
		{"400", "requests 1, keys 1, refunds 0", "rejected"},
	} {
		t.Run(c.fault, func(t *testing.T) {
			t.Parallel()
			env := semeltest.New(t)
			stripe := scenario(t, env, c.fault)
			env.Run()
			parked := env.Parked()
			if got := stripe.summary(); got != c.want || (len(parked) > 0) != (c.parked != "") || !strings.Contains(fmt.Sprint(parked), c.parked) {
				t.Errorf("got %s and parked %v, want %s and %q", got, parked, c.want, c.parked)
			}
		})
	}
}

func TestAStored500EndsWithAdviceAndPausesNothing(t *testing.T) {
	t.Parallel()
	env := semeltest.New(t)
	stripe := scenario(t, env, "500")
	// So that the test need not sit out the minute and a half after which a lookup is believed.
	env.Exec(`CREATE FUNCTION settle() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NEW.deadline = now() - interval ''1 hour''; RETURN NEW; END';
		CREATE TRIGGER settle BEFORE UPDATE ON semel.journal_effects FOR EACH ROW WHEN (NEW.state = 'unknown') EXECUTE FUNCTION settle()`)
	env.Run()
	if parked := fmt.Sprint(env.Parked()); !strings.Contains(parked, "is dead") || !strings.Contains(parked, "replaying a failure") {
		t.Errorf("after %s, parked: %s", stripe.summary(), parked)
	}
	if env.Count(`SELECT count(*) FROM semel.journal_breakers WHERE unknowns > 1`) > 0 {
		t.Error("one call was counted twice towards a pause")
	}
}

func TestARefundSurvivesACrashAtEveryStep(t *testing.T) {
	t.Parallel()
	semeltest.Drill(t, func(env *semeltest.Env) func() error {
		stripe := scenario(t, env)
		return func() error {
			if got := stripe.summary(); !strings.HasSuffix(got, "keys 1, refunds 1") || len(env.Parked()) > 0 {
				return fmt.Errorf("got %s", got)
			}
			return nil
		}
	})
}
