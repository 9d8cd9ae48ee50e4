package httpmemo_test

import (
	"bufio"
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
	"github.com/semel/semel/migrations"
)

func TestMain(m *testing.M) { testenv.Main(m) }

const (
	events = "text/event-stream"
	word   = "data: {\"choices\":[{\"delta\":{\"content\":\"hi\"}}]}\n\n"
	stop   = "data: {\"choices\":[{\"finish_reason\":\"stop\"}]}\n\n"
	done   = "data: [DONE]\n\n"
	start  = "event: message_start\r\ndata: {\"type\":\"message_start\"}\r\n\r\n"
)

type model struct {
	*testenv.Env
	t      *testing.T
	server *httptest.Server
	ledger *effect.Ledger
	asked  atomic.Int64
}

func newModel(t *testing.T, answer http.HandlerFunc) *model {
	t.Parallel()
	m := &model{Env: testenv.New(t), t: t}
	err := migrations.Up(t.Context(), m.Pool, "")
	if err == nil {
		m.ledger, err = effect.NewLedger(effect.Config{Pool: m.Pool, Name: "agent", Strict: true, Logger: testenv.Logger(t)})
	}
	if err != nil {
		t.Fatal(err)
	}
	m.server = httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		m.asked.Add(1)
		answer(w, r)
	}))
	t.Cleanup(m.server.Close)
	return m
}

func (m *model) run() context.Context { return m.ledger.Context(semel.WithKey(m.t.Context(), "task")) }

func (m *model) post(ctx context.Context, kind, body string) (*http.Response, error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, m.server.URL+"?key=secret", strings.NewReader(body))
	if err != nil {
		return nil, err
	}
	req.Header = http.Header{"Content-Type": {kind}, "Authorization": {"Bearer secret"}}
	return (&http.Client{Transport: &httpmemo.Transport{Base: m.server.Client().Transport}}).Do(req)
}

// ask makes one request in a run of its own.
func (m *model) ask(name, kind, body string) (string, error) {
	resp, err := m.post(httpmemo.Name(m.run(), name), kind, body)
	if err != nil {
		return "", err
	}
	defer resp.Body.Close()
	got, err := io.ReadAll(resp.Body)
	return string(got), err
}

func echo(w http.ResponseWriter, r *http.Request) {
	body, _ := io.ReadAll(r.Body)
	w.Header().Set("Content-Type", r.Header.Get("Content-Type"))
	w.Header().Set("Set-Cookie", "session=secret")
	w.Header().Set("Authorization", r.Header.Get("Authorization"))
	_, _ = w.Write(body)
}

func TestOnlyAWholeResponseIsStored(t *testing.T) {
	m := newModel(t, echo)
	for name, c := range map[string]struct {
		kind, body string
		whole      bool
	}{
		"json":           {"application/json", `{"n": 9007199254740993}`, true},
		"half of json":   {"application/json", `{"n":`, false},
		"bytes":          {"audio/mpeg", "\xff\x00\xfe", true},
		"chat":           {events, word + stop + done, true},
		"long chat":      {events, strings.Repeat(word[:30]+strings.Repeat("ab", 500)+word[30:], 10_000) + done, true},
		"chat, no done":  {events, word + stop, true},
		"half a chat":    {events, word + word, false},
		"half an event":  {events, "data: one\n\ndata: tw", false},
		"no event":       {events, ": waiting\n\n", false},
		"chat error":     {events, word + "data: {\"error\":{\"message\":\"overloaded\"}}\n\n" + done, false},
		"message":        {events, start + "event: message_stop\r\ndata: {\"type\":\"message_stop\"}\r\n\r\n", true},
		"half a message": {events, start + "data: {\"type\":\"message_delta\"}\n\n", false},
		"message error":  {events, start + "event: error\ndata: {}\n\n", false},
		"half response":  {events, "data: {\"type\":\"response.created\"}\n\n", false},
		"response":       {events, "data: {\"type\":\"response.created\"}\n\ndata: {\"type\":\"response.completed\"}\n\n", true},
		"other format":   {events, "data: one\n\ndata: two\n\n", true},
	} {
		first, err := m.ask(name, c.kind, c.body)
		if c.whole != (err == nil) || c.whole && first != c.body {
			t.Errorf("%s: got %.80q, %v", name, first, err)
		}
		want := map[bool]string{true: c.body, false: `"again"`}[c.whole]
		if rerun, err := m.ask(name, "application/json", `"again"`); err != nil || rerun != want {
			t.Errorf("%s: the rerun got %.80q, %v", name, rerun, err)
		}
	}
	if n := m.Count(`SELECT count(*) FROM semel.journal_memos WHERE position('secret' IN value) > 0`); n > 0 {
		t.Errorf("%d memos hold a credential", n)
	}
}

func TestAStreamComesAtOnceAndEndsOnlyWhenStored(t *testing.T) {
	more := make(chan struct{})
	m := newModel(t, func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", events)
		_, _ = io.WriteString(w, word)
		w.(http.Flusher).Flush()
		select {
		case <-more:
			_, _ = io.WriteString(w, stop+done)
		case <-r.Context().Done():
		}
	})
	for _, leaveEarly := range []bool{true, false} {
		resp, err := m.post(httpmemo.Name(m.run(), "turn"), events, "")
		if err != nil {
			t.Fatal(err)
		}
		body := bufio.NewReader(resp.Body)
		if _, err := io.ReadFull(body, make([]byte, len(word))); err != nil {
			t.Fatal(err)
		}
		want := 0
		if !leaveEarly {
			close(more)
			_, _ = body.Peek(1)
			want = 1
		}
		if n := m.Count(`SELECT count(*) FROM semel.journal_memos`); n != want {
			t.Errorf("%d memos, want %d", n, want)
		}
		_ = resp.Body.Close()
	}
}

func TestABrokenStreamIsAskedAgain(t *testing.T) {
	m := newModel(t, func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", events)
		_, _ = io.WriteString(w, "data: one\n\n")
		w.(http.Flusher).Flush()
		panic(http.ErrAbortHandler)
	})
	for range 2 {
		if got, err := m.ask("turn", events, ""); got != "data: one\n\n" || err == nil {
			t.Errorf("got %q, %v", got, err)
		}
	}
	if m.asked.Load() != 2 {
		t.Errorf("the model was asked %d times", m.asked.Load())
	}
}

func TestRetryAfterHoldsBackEveryRequest(t *testing.T) {
	m := newModel(t, func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Retry-After", "600")
		http.Error(w, "slow down", http.StatusTooManyRequests)
	})
	if got, err := m.ask("one", events, ""); got != "slow down\n" || err != nil {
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
