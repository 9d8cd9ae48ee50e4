package httpkey_test

import (
	"io"
	"log"
	"net/http"
	"strconv"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/semel/semel/dedupe/httpkey"
	"github.com/semel/semel/outbox"
)

// toTask stores each delivery as a task, in the transaction that stores its key.
func toTask(box *outbox.Outbox) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		event, _ := io.ReadAll(r.Body) // The middleware has it in memory.
		tx, err := httpkey.Tx(r.Context())
		if err == nil {
			_, err = box.Emit(r.Context(), tx, "event", "tasks.payments.event", event)
		}
		if err != nil {
			http.Error(w, "try again", http.StatusInternalServerError)
		}
	}
}

// A webhook that becomes one task, however often it is delivered.
func ExampleKeyFromBody() {
	var pool *pgxpool.Pool
	var checkSignature func(http.Handler) http.Handler // As the sender's documentation says.

	box, err := outbox.New(outbox.Config{Name: "webhooks"})
	if err != nil {
		log.Fatal(err)
	}
	keys, err := httpkey.New(httpkey.Config{
		Pool: pool, Name: "webhooks", Scope: func(*http.Request) (string, error) { return "", nil },
		Key:    httpkey.KeyFromBody("id"),
		Fields: []string{"id"}, // The rest may change between deliveries.
	})
	if err != nil {
		log.Fatal(err)
	}
	http.Handle("POST /webhooks/payments", checkSignature(keys.Wrap(toTask(box))))
}

func TestAWebhookBecomesOneTask(t *testing.T) {
	t.Parallel()
	s := serve(t, httpkey.Config{Key: httpkey.KeyFromBody("id"), Fields: []string{"id"}}, toTask(must(outbox.New(outbox.Config{Name: "webhooks"}))))
	for _, delivery := range []string{`{"id":"e1","try":1}`, `{"id":"e1","try":2}`, `{"id":"e2","try":1}`} {
		s.post("", delivery).is(t, http.StatusOK, "")
	}
	const tasks = `SELECT count(DISTINCT key) FROM semel.relay_outbox WHERE convert_from(payload, 'UTF8') LIKE '{"id":"e_","try":1}'`
	if all, right := s.count(`SELECT count(*) FROM semel.relay_unsent`), s.count(tasks); all != 2 || right != 2 {
		t.Errorf("%d tasks, and %d with a key of their own and the first payload; want 2 of 2", all, right)
	}
}

func TestAWebhookRunsUntilItSucceeds(t *testing.T) {
	t.Parallel()
	s := serve(t, httpkey.Config{Key: httpkey.KeyFromBody("id"), MaxResponseBytes: 1000}, func(w http.ResponseWriter, r *http.Request) {
		order(r.Context())
		w.WriteHeader(must(strconv.Atoi(r.Header.Get("Status"))))
		_, _ = io.WriteString(w, r.Header.Get("Body"))
	})
	s.post("", `{"id":"e1","forged":true}`, "Status", "400").is(t, http.StatusBadRequest, "")
	for _, status := range []int{404, 409, 422} {
		s.post("", `{"id":"e1"}`, "Status", strconv.Itoa(status)).is(t, status, "")
	}
	s.post("", `{"id":"e1"}`, "Status", "200", "Body", strings.Repeat("x", 2000)).is(t, http.StatusInternalServerError, "response_too_large")
	s.post("", `{"id":"e1"}`, "Status", "200").is(t, http.StatusOK, "")
	s.post("", `{"id":"e1"}`, "Status", "404").is(t, http.StatusOK, "")
	s.expect(6, 1)
}
