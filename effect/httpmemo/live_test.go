package httpmemo_test

import (
	"bufio"
	"context"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/semel/semel/effect"
	"github.com/semel/semel/effect/httpmemo"
)

// newSlowModel echoes a request, and then sends what it is given, until it is given "".
func newSlowModel(t *testing.T) (*model, chan<- string) {
	more := make(chan string, 2)
	return newModel(t, func(w http.ResponseWriter, r *http.Request) {
		echo(w, r)
		for {
			w.(http.Flusher).Flush()
			select {
			case next := <-more:
				if next == "" {
					return
				}
				_, _ = io.WriteString(w, next)
			case <-r.Context().Done():
				return
			}
		}
	}), more
}

// open returns a stream's body, of which the caller has read exactly first.
func (m *model) open(ctx context.Context, kind, sent, first string) io.ReadCloser {
	m.t.Helper()
	resp, err := m.post(httpmemo.Name(ctx, "turn"), kind, sent)
	if err != nil {
		m.t.Fatal(err)
	}
	m.t.Cleanup(func() { _ = resp.Body.Close() })
	got := make([]byte, len(first))
	if _, err := io.ReadFull(resp.Body, got); err != nil || string(got) != first {
		m.t.Fatalf("got %q, %v", got, err)
	}
	return resp.Body
}

func TestTextComesAtOnceAndTheEndOnlyWhenStored(t *testing.T) {
	for name, c := range map[string]struct{ kind, first, last string }{
		"chat":         {events, word, stop + done},
		"chat as text": {plain, word, stop + done},
		"ollama":       {lines, ollamaWord, ollamaDone},
		"bedrock":      {frames, chunk(`{"type":"message_start"}`), chunk(`{"type":"message_stop"}`)},
	} {
		t.Run(name, func(t *testing.T) {
			m, more := newSlowModel(t)
			body := m.open(m.run(), c.kind, c.first, c.first)
			more <- c.last // The server never ends the body.
			if _, err := bufio.NewReader(body).Peek(1); err != nil || m.stored() != 1 {
				t.Errorf("%d memos, %v", m.stored(), err)
			}
		})
	}
}

func TestNoToolCallIsShownOfAStreamThatBreaks(t *testing.T) {
	m := newModel(t, echo)
	for name, c := range map[string]struct{ shown, held string }{
		"chat":      {word, sse(`{"choices":[{"delta":{"tool_calls":[{"id":"c"}]}}]}`) + word},
		"message":   {start, sse(`{"type":"content_block_start","content_block":{"type":"tool_use"}}`, `{"type":"content_block_delta"}`)},
		"response":  {sse(`{"type":"response.created"}`), sse(`{"type":"response.output_item.added","item":{"type":"function_call"}}`)},
		"last text": {sse(`{"type":"response.created"}`), sse(`{"type":"response.output_text.done"}`)},
		"gemini":    {sse(geminiWord), sse(`{"candidates":[{"content":{"parts":[{"functionCall":{}}]}}]}`)},
		"ollama":    {ollamaWord, `{"message":{"role":"assistant","tool_calls":[{}]},"done":false}` + "\n"},
		"converse":  {frame("event", "messageStart", "{}"), frame("event", "contentBlockStart", `{"start":{"toolUse":{}}}`)},
		"unknown":   {"", sse("one", "finished") + "data: cu"},
	} {
		if got, err := m.ask(name, events, c.shown+c.held); got != c.shown || err == nil {
			t.Errorf("%s: got %q, %v", name, got, err)
		}
	}
}

func TestAStreamThatIsClosedEarlyIsStored(t *testing.T) {
	m, more := newSlowModel(t)
	body := m.open(m.run(), events, word, word)
	go func() {
		_, _ = body.Read(make([]byte, 1)) // It returns once Close has begun.
		more <- word + stop + done
	}()
	if err := body.Close(); err != nil || m.stored() != 1 {
		t.Fatalf("%d memos, %v", m.stored(), err)
	}
	if got, err := m.ask("turn", events, ""); got != word+word+stop+done || err != nil {
		t.Errorf("the rerun got %q, %v", got, err)
	}
}

func TestOnlyARunThatKnowsOfALostStreamGoesOn(t *testing.T) {
	failure := sse(`{"error":{"code":500}}`)
	for name, c := range map[string]struct {
		last, read      string
		cancel, readAll bool
		goesOn          bool
	}{
		"left before it broke":    {},
		"left before its error":   {last: failure},
		"left and cancelled":      {cancel: true},
		"read until it broke":     {readAll: true, goesOn: true},
		"read its error":          {last: failure, read: failure, goesOn: true},
		"read until it cancelled": {cancel: true, readAll: true, goesOn: true},
	} {
		t.Run(name, func(t *testing.T) {
			m, more := newSlowModel(t)
			run := m.run()
			asking, cancel := context.WithCancel(run)
			defer cancel()
			body := m.open(asking, events, word, word)
			if c.cancel {
				cancel()
			} else {
				more <- c.last
			}
			if _, err := io.ReadFull(body, make([]byte, len(c.read))); err != nil {
				t.Fatal(err)
			}
			if c.readAll {
				_, _ = io.ReadAll(body)
			}
			_ = body.Close()

			called := false
			charge := effect.Effect[int, int]{Name: "charge", Call: func(context.Context, string, int) (int, error) {
				called = true
				return 0, nil
			}}
			_, err := charge.Do(run, "order", 500)
			if called != c.goesOn || !called && !strings.Contains(err.Error(), "left a streamed response early") {
				t.Errorf("called: %v, %v", called, err)
			}
		})
	}
}

func TestACallWaitsUntilTheTextThatItFollowsIsStored(t *testing.T) {
	for name, c := range map[string]struct {
		last   string
		called bool
	}{"the stream ends": {stop + done, true}, "the stream breaks": {"", false}} {
		t.Run(name, func(t *testing.T) {
			m, more := newSlowModel(t)
			run := m.run()
			m.open(run, events, word, word)
			called := false
			mail := effect.Effect[int, int]{Name: "mail", Call: func(context.Context, string, int) (int, error) {
				if called = true; m.stored() != 1 {
					t.Error("the call followed text that was not stored")
				}
				return 0, nil
			}}
			impatient, cancel := context.WithTimeout(run, 300*time.Millisecond)
			defer cancel()
			if _, err := mail.Do(impatient, "early", 1); err == nil {
				t.Error("a call was made in the middle of the stream")
			}
			more <- c.last
			if _, err := mail.Do(run, "reply", 2); called != c.called {
				t.Errorf("called: %v, %v", called, err)
			}
		})
	}
}

func TestABrokenConnectionIsAskedAgain(t *testing.T) {
	m := newModel(t, func(w http.ResponseWriter, r *http.Request) {
		echo(w, r)
		w.(http.Flusher).Flush()
		panic(http.ErrAbortHandler)
	})
	for _, sent := range []string{"short", "some longer text", sse("one", "two"), word + stop} {
		if got, err := m.ask("turn", plain, sent); err == nil || m.stored() > 0 {
			t.Errorf("got %q, %v", got, err)
		}
	}
}
