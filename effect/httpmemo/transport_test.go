package httpmemo_test

import (
	"context"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/semel/semel"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/effect/httpmemo"
	"github.com/semel/semel/internal/testing/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

const (
	events   = "text/event-stream"
	document = "application/json"
	lines    = "application/x-ndjson"
	word     = "data: {\"choices\":[{\"delta\":{\"content\":\"hi\"}}]}\n\n"
	stop     = "data: {\"choices\":[{\"finish_reason\":\"stop\"}]}\n\n"
	done     = "data: [DONE]\n\n"
	start    = "event: message_start\r\ndata: {\"type\":\"message_start\"}\r\n\r\n"
)

type model struct {
	*testenv.Env
	t      *testing.T
	server *httptest.Server
	ledger *effect.Ledger
	asked  atomic.Int64
	memos  httpmemo.Transport
}

func newModel(t *testing.T, answer http.HandlerFunc) *model {
	t.Parallel()
	m := &model{Env: testenv.NewMigrated(t), t: t}
	var err error
	m.ledger, err = effect.NewLedger(effect.Config{Pool: m.Pool, Name: "agent", Logger: testenv.Logger(t)})
	if err != nil {
		t.Fatal(err)
	}
	m.server = httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		m.asked.Add(1)
		answer(w, r)
	}))
	t.Cleanup(m.server.Close)
	m.memos.Base = m.server.Client().Transport
	return m
}

func (m *model) run() context.Context { return m.ledger.Context(semel.WithKey(m.t.Context(), "task")) }

func (m *model) post(ctx context.Context, kind, body string) (*http.Response, error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, m.server.URL+"?key=secret", strings.NewReader(body))
	if err != nil {
		return nil, err
	}
	req.Header = http.Header{"Content-Type": {kind}, "Authorization": {"Bearer secret"}, "Accept": {document}}
	return (&http.Client{Transport: &m.memos}).Do(req)
}

func (m *model) stored() int { return m.Count(`SELECT count(*) FROM semel.journal_memos`) }

// ask makes one request in a run of its own.
func (m *model) ask(name, kind, body string) (string, error) {
	resp, err := m.post(httpmemo.Name(m.run(), name), kind, body)
	if err != nil {
		return "", err
	}
	defer resp.Body.Close()
	got, err := io.ReadAll(resp.Body)
	if resp.StatusCode != http.StatusOK {
		err = statusError(resp.StatusCode)
	}
	return string(got), err
}

type statusError int

func (e statusError) Error() string { return http.StatusText(int(e)) }

func echo(w http.ResponseWriter, r *http.Request) {
	body, _ := io.ReadAll(r.Body)
	w.Header().Set("Content-Type", r.Header.Get("Content-Type"))
	w.Header().Set("Set-Cookie", "session=secret")
	w.Header().Set("Authorization", r.Header.Get("Authorization"))
	_, _ = w.Write(body)
}

func TestRetryAfterHoldsBackEveryRequest(t *testing.T) {
	m := newModel(t, func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Retry-After", "600")
		http.Error(w, "slow down", http.StatusTooManyRequests)
	})
	if got, err := m.ask("one", events, ""); got != "slow down\n" || !errors.Is(err, statusError(429)) {
		t.Fatalf("got %q, %v", got, err)
	}
	if _, err := m.ask("two", events, ""); !errors.Is(err, effect.ErrLimited) || m.asked.Load() != 1 {
		t.Fatalf("after %d requests, got %v", m.asked.Load(), err)
	}
}

func TestOnlyAHandlerMustNameItsRequests(t *testing.T) {
	m := newModel(t, echo)
	for ctx, refused := range map[context.Context]bool{m.run(): true, t.Context(): false} {
		resp, err := m.post(ctx, events, "")
		if err == nil {
			_ = resp.Body.Close()
		}
		if (err != nil) != refused {
			t.Errorf("got %v, want a refusal: %v", err, refused)
		}
	}
}

func TestWhatAReleaseStoredIsReplayedUnjudged(t *testing.T) {
	m := newModel(t, echo)
	// The record of release 089d56d, which stored such an error.
	type released struct {
		Status int         `json:"status"`
		Header http.Header `json:"header"`
		Body   string      `json:"body,omitempty"`
		Gzip   []byte      `json:"body_gzip,omitempty"`
	}
	const body = `{"error":{"code":429}}`
	_, err := effect.Memo(m.run(), "turn", func(context.Context) (released, error) {
		return released{Status: 200, Header: http.Header{"Content-Type": {document}}, Body: body}, nil
	})
	if err != nil {
		t.Fatal(err)
	}
	if got, err := m.ask("turn", document, "{}"); got != body || err != nil || m.asked.Load() != 0 {
		t.Errorf("after %d requests, got %q, %v", m.asked.Load(), got, err)
	}
}
