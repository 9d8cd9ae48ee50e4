package httpkey_test

import (
	"io"
	"net"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/semel/semel"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/dedupe/httpkey"
	"github.com/semel/semel/internal/testing/testenv"
)

func echoKey(w http.ResponseWriter, r *http.Request) {
	must(io.WriteString(w, semel.FromContext(r.Context()).Key))
}

func TestTheKeyComesFromWhereTheSenderPutsIt(t *testing.T) {
	t.Parallel()
	_, pool := database(t)
	with := func(header ...string) sample { return sample{header: header} }
	structured := func(body string) sample {
		return sample{body: body, header: []string{"Content-Type", "application/cloudevents+json; charset=utf-8", "ce-id", "ignored"}}
	}
	event := func(id string) string { return semel.DeriveKey("cloudevent", "/shop ü", id) }
	header, body := httpkey.KeyFromHeader("webhook-id"), httpkey.KeyFromBody("event.id")
	for _, c := range []struct {
		key       func(*http.Request, []byte) (string, error)
		request   sample
		want      string // the key, or else part of the problem's detail
		wantError string
	}{
		{header, with("Webhook-Id", "w1", semel.HeaderKey, `"broken`), "w1", ""},
		{header, with(semel.HeaderKey, "k"), "header webhook-id is missing", "key_missing"},
		{header, with("Webhook-Id", "a", "Webhook-Id", "b"), "twice", "key_invalid"},
		{header, with("Webhook-Id", strings.Repeat("w", 256)), "256 bytes", "key_invalid"},
		{body, sample{body: `{"event": {"id": "e\u0031"}}`}, "e1", ""},
		{body, encoded("gzip", "\ufeff"+`{"event":{"id":9007199254740993}}`), "9007199254740993", ""},
		{body, form("x=1&event.id=e%203"), "e 3", ""},
		{body, form(`{"event":{"id":"e4"}}`), "e4", ""},
		{body, sample{body: `{"event":{"id":null}}`}, "event.id is missing", "key_missing"},
		{body, sample{body: `[1]`}, "event.id is missing", "key_missing"},
		{body, sample{body: `{"event":`}, "neither JSON", "key_missing"},
		{body, sample{body: `{"event":{"id":{}}}`}, "neither a string", "key_invalid"},
		{body, sample{body: `{"event":{"id":"a\u0000"}}`}, "control character", "key_invalid"},
		{httpkey.CloudEventKey, with("ce-source", "/shop%20%C3%BC", "ce-id", `"1"`), event("1"), ""},
		{httpkey.CloudEventKey, structured(`{"source":"/shop ü","id":"2","data":{"id":"other"}}`), event("2"), ""},
		{httpkey.CloudEventKey, with("ce-id", "3"), "both a source and an id", "key_missing"},
		{httpkey.CloudEventKey, structured(`{"source":"/shop","id":4}`), "as strings", "key_missing"},
		{httpkey.CloudEventKey, with("Content-Type", "application/cloudevents-batch+json"), "batch", "key_invalid"},
	} {
		s := serve(t, httpkey.Config{Pool: pool, Key: c.key}, echoKey)
		got := s.postAs("", c.request)
		if c.wantError != "" {
			if !strings.Contains(got.is(t, http.StatusBadRequest, c.wantError).body, c.want) {
				t.Errorf("got %s, want %q in it", got.body, c.want)
			}
			continue
		}
		if again := s.postAs("", c.request); got.body != c.want || !again.replayed() {
			t.Errorf("got %d %s and then %d, want the key %q and a replay", got.status, got.body, again.status, c.want)
		}
	}
}

func TestACloudEventHasOneKeyOverHTTPAndNATS(t *testing.T) {
	t.Parallel()
	for _, m := range []consumer.Message{
		{Header: map[string][]string{"ce-source": {"/shop"}, "ce-id": {"1"}}, Payload: []byte(`{"id":"other"}`)},
		{Payload: []byte(`{"specversion":"1.0","source":"/shop","id":"1"}`)},
	} {
		if key, err := consumer.CloudEventKey(m); key != semel.DeriveKey("cloudevent", "/shop", "1") {
			t.Errorf("%+v: got %q, %v", m, key, err)
		}
	}
}

func TestAnOptionalKeyLeavesTheBodyForTheHandler(t *testing.T) {
	t.Parallel()
	s := serve(t, httpkey.Config{Key: httpkey.KeyFromBody("id"), Optional: true}, func(w http.ResponseWriter, r *http.Request) {
		must(w.Write(must(io.ReadAll(r.Body))))
	})
	for _, body := range []string{`{"ping":1}`, `{"ping":1}`, `{"id":1}`, `{"id":1}`} {
		if got := s.post("", body); got.body != body {
			t.Errorf("got %d %s, want %s", got.status, got.body, body)
		}
	}
	s.expect(3, 0)
}

func TestABodyThatNeverEndsIsGivenUp(t *testing.T) {
	t.Parallel()
	s := serve(t, httpkey.Config{Timeout: 200 * time.Millisecond}, created)
	conn := must(net.Dial("tcp", s.server.Listener.Addr().String()))
	defer conn.Close()
	must(0, conn.SetDeadline(time.Now().Add(testenv.Timeout)))
	must(io.WriteString(conn, "POST / HTTP/1.1\r\nHost: shop\r\nIdempotency-Key: k\r\nContent-Length: 10\r\n\r\nhalf"))
	if answer, err := io.ReadAll(conn); err != nil || !strings.Contains(string(answer), "request_unreadable") {
		t.Errorf("got %q, %v", answer, err)
	}
}
