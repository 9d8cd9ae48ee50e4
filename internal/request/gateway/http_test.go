package gateway_test

import (
	"fmt"
	"io"
	"net/http"
	"regexp"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/semel/semel/internal/testing/testenv"
)

func callBody(id int, args string) string {
	return fmt.Sprintf(`{"jsonrpc":"2.0","id":%d,"method":"tools/call","params":{"name":"write","arguments":%s}}`, id, args)
}

// scripted starts a gateway whose upstream is handle.
func scripted(t *testing.T, handle http.HandlerFunc) (r *rig, url string) {
	t.Parallel()
	r = newRig(t, overHTTP, "tools: {write: {policy: write}}")
	r.intercept = func(w http.ResponseWriter, req *http.Request) bool { handle(w, req); return true }
	_, url = listen(t, r.env.Environ(), append(r.flags, "--upstream", r.address)...)
	return r, url
}

func TestOnlyARefusalFreesACall(t *testing.T) {
	var status, calls atomic.Int64
	_, url := scripted(t, func(w http.ResponseWriter, _ *http.Request) {
		calls.Add(1)
		w.Header().Set("Location", "/elsewhere")
		w.WriteHeader(int(status.Load()))
		_, _ = io.WriteString(w, "the upstream's words")
	})
	for code, want := range map[int]int64{401: 2, 404: 2, 429: 2, 307: 2, 200: 1, 202: 1, 303: 1, 409: 1, 422: 1, 424: 1, 499: 1, 500: 1, 502: 1, 503: 1} {
		status.Store(int64(code))
		calls.Store(0)
		post(t, url, callBody(1, fmt.Sprintf(`{"n":%d}`, code)))
		got, body := post(t, url, callBody(2, fmt.Sprintf(`{"n":%d}`, code)))
		if calls.Load() != want {
			t.Errorf("after %d there were %d calls, want %d", code, calls.Load(), want)
		}
		if code/100 == 4 && want == 2 && (got != code || body != "the upstream's words") {
			t.Errorf("a refusal with %d became %d %s", code, got, body)
		}
	}
}

func TestAClosedStreamIsResumedAndNothingIsLost(t *testing.T) {
	const args = `{"n":9007199254740993,"new":"<&>"}`
	r, url := scripted(t, func(w http.ResponseWriter, req *http.Request) {
		w.Header().Set("Content-Type", "text/event-stream")
		if body, _ := io.ReadAll(req.Body); strings.Contains(string(body), args) {
			_, _ = io.WriteString(w, ": hello\r\nid: 7\r\nretry: 1\r\ndata: {\"jsonrpc\":\"2.0\",\r\ndata: \"method\":\"notifications/progress\"}\r\n\r\n")
		} else if req.Header.Get("Last-Event-ID") == "7" {
			_, _ = io.WriteString(w, `data: {"jsonrpc":"2.0","id":1,"result":{"content":[],"future":`+args+"}}\n\n")
		}
	})
	_, body := post(t, url, callBody(1, args))
	if !strings.Contains(body, "notifications/progress") || !strings.Contains(body, args) {
		t.Fatalf("got %s", body)
	}

	r.awaitRows(1, `gateway_requests WHERE state = 'answered'`)
	resume, err := http.NewRequestWithContext(t.Context(), http.MethodGet, url, nil)
	must(t, err)
	resume.Header.Set("Last-Event-ID", regexp.MustCompile(`id: (.*)`).FindStringSubmatch(body)[1])
	resp, err := bearer("").RoundTrip(resume)
	must(t, err)
	defer resp.Body.Close()
	if rest, _ := io.ReadAll(resp.Body); !strings.Contains(string(rest), `"id":1,`) || !strings.Contains(string(rest), "Call again") {
		t.Fatalf("a client that resumes gets %s", rest)
	}
	if _, body := post(t, url, callBody(1, args)); !strings.Contains(body, "This is a replay") || !strings.Contains(body, args) {
		t.Fatalf("a client that calls again gets %s", body)
	}
}

func TestACancellationCountsAtAnyCopyAndAfterTheAnswer(t *testing.T) {
	var requests atomic.Int64
	r, url := scripted(t, func(w http.ResponseWriter, _ *http.Request) {
		requests.Add(1)
		_, _ = io.WriteString(w, `{"jsonrpc":"2.0","id":1,"result":{"content":[]}}`)
	})
	_, other := listen(t, r.env.Environ(), append(r.flags, "--upstream", r.address)...)
	post(t, url, callBody(1, `{}`), "Mcp-Session-Id", "s")
	post(t, other, `{"jsonrpc":"2.0","method":"notifications/cancelled","params":{"requestId":1}}`, "Mcp-Session-Id", "s")
	if _, body := post(t, url, callBody(2, `null`), "Mcp-Session-Id", "s"); !strings.Contains(body, "This is a replay") || requests.Load() != 1 {
		t.Fatalf("after %d requests to the upstream, got %s", requests.Load(), body)
	}
}

func TestAClientMayLeaveWhileTheToolsAreListed(t *testing.T) {
	t.Parallel()
	for method, body := range map[string]string{
		http.MethodPost:   `{"jsonrpc":"2.0","method":"notifications/cancelled","params":{"requestId":1}}`,
		http.MethodDelete: "",
	} {
		t.Run(method, func(t *testing.T) {
			t.Parallel()
			r, listing := newRig(t, overHTTP, ""), make(chan struct{}, 2)
			r.intercept = func(w http.ResponseWriter, req *http.Request) bool {
				if asked, _ := io.ReadAll(req.Body); strings.Contains(string(asked), "tools/list") {
					listing <- struct{}{}
					<-r.open
				}
				_, _ = io.WriteString(w, `{"jsonrpc":"2.0","id":1,"result":{"content":[]}}`)
				return true
			}
			_, url := listen(t, r.env.Environ(), append(r.flags, "--upstream", r.address)...)
			var first sync.WaitGroup
			first.Go(func() { post(t, url, callBody(1, `{}`), "Mcp-Session-Id", "s") })
			testenv.Receive(t, "the request for the tools", listing)

			leave, err := http.NewRequestWithContext(t.Context(), method, url, strings.NewReader(body))
			must(t, err)
			leave.Header.Set("Mcp-Session-Id", "s")
			resp, err := bearer("").RoundTrip(leave)
			must(t, err)
			must(t, resp.Body.Close())
			r.release()
			first.Wait()

			if _, got := post(t, url, callBody(2, `{}`), "Mcp-Session-Id", "s"); !strings.Contains(got, "This is a replay") {
				t.Fatalf("the retry got %s", got)
			}
		})
	}
}

func TestBadRequestsDoNotReachTheUpstream(t *testing.T) {
	_, url := scripted(t, func(http.ResponseWriter, *http.Request) { t.Error("a request reached the upstream") })
	for _, bad := range []struct {
		body, want string
		header     []string
	}{
		{body: `{"jsonrpc":`, want: "not a JSON-RPC object"},
		{body: "[" + callBody(1, `{}`) + "]", want: "batch"},
		{body: `{"jsonrpc":"2.0","method":"tools/call","params":{"name":"write"}}`, want: "needs an id"},
		{body: `{"jsonrpc":"2.0","id":1,"method":"tools/call"}`, want: "names no tool"},
		{body: callBody(1, `[1]`), want: "not a JSON object"},
		{body: callBody(1, `{},"_meta":{"semel/idempotency-key":7}`), want: "not a string"},
		{body: callBody(1, `{},"_meta":{"semel/idempotency-key":"a","io.modelcontextprotocol/idempotencyKey":"b"}`), want: "two different keys"},
		{body: callBody(1, `{"a":"`+strings.Repeat("x", 8<<20)+`"}`), want: "the limit is"},
		{body: callBody(1, `{}`), header: []string{"Origin", "https://example.com"}, want: "this machine"},
		{body: callBody(1, `{}`), header: []string{"Host", "example.com"}, want: "this machine"},
	} {
		if _, body := post(t, url, bad.body, bad.header...); !strings.Contains(body, bad.want) {
			t.Errorf("%.80s: got %s, want %q", bad.body, body, bad.want)
		}
	}
}

func TestAShutdownFinishesTheCallsInFlight(t *testing.T) {
	t.Parallel()
	r := newRig(t, overHTTP, "")
	gateway, url := listen(t, r.env.Environ(), append(r.flags, "--upstream", r.address)...)
	go func() {
		defer r.release()
		r.awaitRuns(1)
		_ = gateway.Signal(syscall.SIGTERM)
		r.awaitRows(1, `journal_effects WHERE deadline > first_sent_at + interval '2.4 s'`)
	}()
	if _, body := post(t, url, callBody(1, `{"wait":true}`)); !strings.Contains(body, "run 1") {
		t.Errorf("got %s", body)
	}
	if status := testenv.Wait(t, gateway); status != 0 || gateway.Stdout() != "" {
		t.Errorf("exit status %d, and output %q", status, gateway.Stdout())
	}
	r.awaitRows(1, `gateway_requests WHERE state = 'answered'`)
}

func TestTheUpstreamsKeyIsNotToldToAClient(t *testing.T) {
	t.Parallel()
	r := newRig(t, overHTTP, "tools: {write: {policy: write}}")
	r.intercept = func(w http.ResponseWriter, req *http.Request) bool {
		w.Header().Set("Content-Type", "application/json")
		_, _ = fmt.Fprintf(w, `{"jsonrpc":"2.0","id":1,"error":{"code":-32001,"message":"%s timed out"}}`, req.RequestURI)
		return true
	}
	_, url := listen(t, r.env.Environ(), append(r.flags, "--upstream", r.address+"?key=hunter2")...)
	for range 2 { // The second is answered from the record.
		if _, body := post(t, url, callBody(1, `{}`)); strings.Contains(body, "hunter2") || !strings.Contains(body, "unknown") {
			t.Errorf("the client got %s", body)
		}
	}
}
