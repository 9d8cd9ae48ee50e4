package httptasks

import (
	"bytes"
	"compress/gzip"
	"context"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel/admin"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/request"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/internal/testing/wirefault"
)

func zipped(s string) string {
	var b bytes.Buffer
	w := gzip.NewWriter(&b)
	_, _ = io.WriteString(w, s)
	_ = w.Close()
	return b.String()
}

func TestOneTaskHoweverItIsSent(t *testing.T) {
	r := newRig(t)
	r.work()
	const body = `{"id":"é","note":"n"}`
	for _, way := range [][]string{
		{body, "Content-Type", "application/x-www-form-urlencoded"},
		{body, "Content-Type", "text/plain;charset=UTF-8"},
		{"\ufeff" + body, "Content-Type", "application/json; charset=utf-8"},
		{zipped(body), "Content-Encoding", "GZIP"},
		{` { "note": "n",` + "\r\n" + `"id": "\u00e9" }`},
		{body, key, `"k 1"`},
	} {
		r.post("/submit/tasks.echo", way[0], append(way[1:], key, "k 1", "Prefer", waitLong)...).is(body)
	}
	chunked := io.MultiReader(strings.NewReader(body))
	r.do(http.MethodPost, "/submit/tasks.echo", chunked, key, `"k 1"`, "Prefer", waitLong).is(body)
	r.post("/submit/tasks.echo", body, key, "k 1").want(202, `{"key":"k 1"}`)
	r.WantRows(`SELECT key FROM semel.task_keys`, "k 1")
}

func TestBadRequestsStoreNothing(t *testing.T) {
	r := newRig(t)
	const path = "/submit/tasks.echo"
	r.post(path, "{}").refused(400, request.CodeKeyMissing)
	r.post(path, "{}", key, `"open`).refused(400, request.CodeKeyInvalid, "closing quote")
	r.post(path, "{}", key, "a", key, "b").refused(400, request.CodeKeyInvalid, "twice")
	r.post(path, "{}", key, strings.Repeat("k", 256)).refused(400, request.CodeKeyInvalid, "255")
	r.post(path, "{}", key, "k", "Semel-Expires", "soon").refused(400, request.CodeBadRequest, "RFC 3339")
	for body, phrase := range map[string]string{"": "empty", " \n": "empty", "a=1": "not JSON", `{"a":1}{}`: "not JSON", "\"\xe9\"": "UTF-8"} {
		r.post(path, body, key, "k").refused(400, request.CodeBadRequest, phrase)
		r.post("/tasks/k/signals/s", body).refused(400, request.CodeBadRequest, phrase)
	}
	r.post(path, "{}", key, "k", "Content-Encoding", "gzip").refused(400, request.CodeBadRequest, "Content-Encoding")
	r.post(path, "{}", key, "k", "Content-Encoding", "rot13").refused(400, request.CodeBadRequest, "rot13")
	text := func(size int) string { return `"` + strings.Repeat("x", size-2) + `"` }
	r.post(path, text(1<<20+1), key, "k").refused(413, request.CodeRequestTooLarge, "1048576")
	r.post(path, zipped(text(2<<20)), key, "k", "Content-Encoding", "gzip").refused(413, request.CodeRequestTooLarge, "inflates")
	r.post(path, text(1<<20), key, "k").refused(413, request.CodeRequestTooLarge, "with its headers")
	r.StreamWith(jetstream.StreamConfig{Name: "SMALL", Subjects: []string{"nowhere.small"}, MaxMsgSize: 500})
	r.post("/submit/nowhere.small", text(1000), key, "k").refused(413, request.CodeRequestTooLarge, "stream")

	for _, subject := range []string{"tasks.*", "tasks.%3E", "tasks..a", "tasks.a%20b", "tasks.a%0D%0APUB", "$JS.API.STREAM.DELETE.TASKS"} {
		r.post("/submit/"+subject, "{}", key, "k").refused(400, request.CodeBadRequest, "subject")
	}
	r.post("/submit/private.echo", "{}", key, "k").refused(403, request.CodeSubjectForbidden)
	all := r.another(func(c *Config) { c.Subjects = []string{">"} }, nil)
	all.post("/submit/_INBOX.x", "{}", key, "k").refused(403, request.CodeSubjectForbidden)
	all.post("/submit/$JS.API.STREAM.DELETE.TASKS", "{}", key, "k").refused(400, request.CodeBadRequest)

	for _, path := range []string{"/", "/tasks/", "/tasks/a/b", "/tasks//events", "/tasks/k/", "/tasks/k/signals/", "/submit"} {
		r.get(path).refused(404, request.CodeNoRoute)
	}
	if allow := r.get(path).refused(405, request.CodeWrongMethod).header.Get("Allow"); allow != "POST" {
		t.Errorf("Allow: %s", allow)
	}
	if allow := r.do(http.MethodDelete, "/tasks/k", nil).refused(405, request.CodeWrongMethod).header.Get("Allow"); allow != "GET, HEAD" {
		t.Errorf("Allow: %s", allow)
	}
	r.do(http.MethodHead, "/tasks/k/cancel", nil).want(405)
	if stored := len(r.Messages("TASKS")) + r.Count(`SELECT count(*) FROM semel.journal_answers`); stored > 0 {
		t.Errorf("%d tasks or signals were stored", stored)
	}
}

func TestAnyKeyCanBeFoundAgain(t *testing.T) {
	r := newRig(t)
	r.work()
	for _, k := range []string{"orders/17/events", "/", ".", "..", "a.b", "100%", "%2F", "a b+c", "ключ/é", "a?b#c;d", "events"} {
		body := fmt.Sprintf(`{"id":%q}`, k)
		answer := r.post("/submit/tasks.echo", body, key, k, "Prefer", waitLong)
		answer.is(body)
		found, err := (&url.URL{Path: prefix + "/submit/tasks.echo"}).Parse(answer.header.Get("Location"))
		must(t, err)
		path := strings.TrimPrefix(found.EscapedPath(), prefix)
		r.get(path).want(200, `"result":`+body)
		r.follow(path+"/events").until("result", body)
		r.do(http.MethodHead, path, nil).want(200)
		r.do(http.MethodHead, path+"/events", nil).want(200)
	}
	r.get("/tasks/ключ%2fé").want(200, `"done"`) // As curl sends it.
}

func TestAReusedKeyIsJudgedAsItsWorkerWould(t *testing.T) {
	r := newRig(t)
	r.work()
	const first = `{"id":"a","note":"1"}`
	for subject, c := range map[string]struct{ repeat, other string }{
		"tasks.echo":         {`{"note":"1","id":"a"}`, `{"id":"a","note":"2"}`},
		"tasks.fields.some":  {`{"id":"a","note":"2"}`, `{"id":"b","note":"1"}`},
		"tasks.fields.whole": {first, `{"id":"a","note":"2"}`},
	} {
		r.post("/submit/"+subject, first, key, subject, "Prefer", waitLong).is(first)
		r.post("/submit/"+subject, c.repeat, key, subject, "Prefer", waitLong).is(first)
		r.post("/submit/"+subject, c.other, key, subject).refused(422, request.CodeConflict)
		r.post("/submit/tasks.bytes", first, key, subject).refused(422, request.CodeConflict)
	}
	r.WantRows(`SELECT state FROM semel.task_pending`)

	// Only the worker can compute these, and on a busy machine its answer can come too late.
	decided := func(body string) (a answer) {
		testenv.Eventually(t, "a verdict", func() bool {
			a = r.post("/submit/tasks.caseless", body, key, "own", "Prefer", waitLong)
			return a.status != 202
		})
		return a
	}
	decided(first).is(first)
	decided(`{"id":"A"}`).is(first)
	decided(`{"id":"b"}`).refused(422, request.CodeConflict)
}

func TestAWaiterNeverGetsTheResultOfOtherContent(t *testing.T) {
	r := newRig(t)
	// Both are published before Postgres knows the key.
	answers := make(chan answer, 2)
	for _, id := range []string{"a", "b"} {
		go func() { answers <- r.post("/submit/tasks.echo", `{"id":"`+id+`"}`, key, "k", "Prefer", waitLong) }()
	}
	testenv.Eventually(t, "both tasks", func() bool { return len(r.Messages("TASKS")) == 2 })
	r.work()
	got := []int{testenv.Receive(t, "an answer", answers).status, testenv.Receive(t, "an answer", answers).status}
	if slices.Sort(got); !slices.Equal(got, []int{200, 422}) {
		t.Errorf("got %v, want a result and a refusal", got)
	}
}

func TestAQueuedTaskHasItsKey(t *testing.T) {
	r := newRig(t)
	w, err := consumer.New(consumer.Config{
		Pool: r.Pool, JetStream: r.JS, Stream: "TASKS", Name: "ordered", Logger: testenv.Logger(t),
		OrderingKey: func(consumer.Message) (string, error) { return "one", nil },
	})
	must(t, err)
	consumer.HandleLong(w, "tasks.slow", func(ctx context.Context, _ *consumer.LongTask[order]) (int, error) {
		<-t.Context().Done()
		return 0, nil
	})
	r.run(w)
	r.post("/submit/tasks.slow", `{"id":"a"}`, key, "head").want(202)
	r.post("/submit/tasks.slow", `{"id":"a"}`, key, "behind").want(202)
	r.awaitState("behind", `"queued"`)
	r.post("/submit/tasks.slow", `{"id":"b"}`, key, "behind").refused(422, request.CodeConflict)
	r.post("/submit/tasks.slow", ` {"id":"a"}`, key, "behind").want(202)
}

func TestWaitingForEachEnding(t *testing.T) {
	r := newRig(t)
	r.post("/submit/tasks.nothing", "{}", key, "early", "Prefer", "wait=0.05").want(202)
	r.get("/tasks/early").want(200, `"state":"unknown"`)
	r.work()
	r.post("/submit/tasks.nothing", "{}", key, "early", "Prefer", waitLong).is("null")

	r.post("/submit/tasks.echo", `{"id":"a"}`, key, "late", "Prefer", waitLong, "Semel-Expires", "2020-01-01T00:00:00Z").refused(410, request.CodeGivenUp, "expired")
	r.post("/submit/tasks.talk", "{}", key, "talk").want(202)
	r.awaitState("talk", `"mailbox":"chat"`)
	r.another(func(c *Config) { c.MaxWait = 50 * time.Millisecond }, nil).post("/submit/tasks.talk", "{}", key, "talk", "Prefer", "wait=99999").want(202)

	dead := r.post("/submit/tasks.fail", "{}", key, "dead", "Prefer", waitLong).refused(500, request.CodeFailed, "dead")
	if shown := dead.body + r.get("/tasks/dead").want(200, `"dead"`).body + r.follow("/tasks/dead/events").until("state", `"dead"`).data; strings.Contains(shown, "ledger_7") {
		t.Errorf("the error's text is shown: %s", shown)
	}
	frank := r.another(func(c *Config) { c.ShowErrors = true }, nil)
	frank.post("/submit/tasks.fail", "{}", key, "dead", "Prefer", waitLong).refused(500, request.CodeFailed, "ledger_7")
	frank.get("/tasks/dead").want(200, "ledger_7")

	r.post("/submit/tasks.echo", `{"id":"a"}`, key, "gone", "Prefer", waitLong).is(`{"id":"a"}`)
	operator, err := admin.New(admin.Config{Pool: r.Pool})
	must(t, err)
	_, err = operator.Erase(t.Context(), admin.EraseRequest{Actor: "test", Key: "gone"})
	must(t, err)
	r.post("/submit/tasks.echo", `{"id":"a"}`, key, "gone", "Prefer", waitLong).refused(410, request.CodeErased)
}

func TestAConsumerThatOnlyListensDoesNotHideTheResult(t *testing.T) {
	r := newRig(t)
	gates := map[string]chan struct{}{"listener": make(chan struct{}), "answerer": make(chan struct{})}
	for name, gate := range gates {
		w, err := consumer.New(consumer.Config{Pool: r.Pool, JetStream: r.JS, Stream: "TASKS", Name: name, Logger: testenv.Logger(t)})
		must(t, err)
		consumer.HandleLong(w, "tasks.both", func(_ context.Context, task *consumer.LongTask[string]) (result []byte, _ error) {
			if task.Data == name {
				select {
				case <-gate:
				case <-t.Context().Done():
				}
			}
			if name == "answerer" {
				result = []byte("42")
			}
			return result, nil
		})
		r.run(w)
		testenv.Eventually(t, "the "+name+" to be running", func() bool { return w.Health() == nil })
	}
	for last, gate := range gates {
		answers := make(chan answer, 1)
		go func() { answers <- r.post("/submit/tasks.both", `"`+last+`"`, key, last, "Prefer", waitLong) }()
		testenv.Eventually(t, "the other to end", func() bool {
			return r.Count(`SELECT count(*) FROM semel.task_keys WHERE key = $1 AND finished_at IS NOT NULL`, last) == 1
		})
		close(gate)
		testenv.Receive(t, "the answer", answers).is("42")
	}
}

func TestPreferIsReadAsItIsWritten(t *testing.T) {
	t.Parallel()
	for header, seconds := range map[string]float64{
		"wait=5": 5, "WAIT = 5": 5, `wait="5"`: 5, "respond-async, Wait=5; x=1, wait=9": 5, "return=minimal\nwait=5": 5, "wait=0.5": .5,
		"wait=" + strings.Repeat("9", 400): 60, "wait=-1": 0, "wait=soon": 0, "wait=NaN": 0, "wait": 0, "await=5": 0, "": 0,
	} {
		if got := preferredWait(http.Header{"Prefer": strings.Split(header, "\n")}, time.Minute); got.Seconds() != seconds {
			t.Errorf("%.40q: got %s, want %v s", header, got, seconds)
		}
	}
}

func TestOnlyTheKeyTheExpiryAndTheTraceGoWithATask(t *testing.T) {
	r := newRig(t)
	const trace = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"
	r.post("/submit/tasks.echo", "{}", key, "k", "User", "ann", "Traceparent", trace, "Semel-Expires", "2090-01-01t00:00:00z",
		"Semel-Scope", "bob", "Semel-Hop", "h", "Semel-Root", "r", "Semel-Parent", "p", "Semel-Reply-To", "x", "Semel-Awaited", "1",
		"Nats-Rollup", "all", "Nats-Msg-Id", "mine", "Authorization", "Bearer secret").want(202)
	header := r.Messages("TASKS")[0].Header
	if header.Get("Nats-Msg-Id") == "mine" {
		t.Error("the caller chose the message's id")
	}
	header.Del("Nats-Msg-Id")
	want := map[string][]string{key: {"k"}, "Semel-Scope": {"ann"}, "Semel-Expires": {"2090-01-01T00:00:00Z"}, "traceparent": {trace}}
	if !maps.EqualFunc(header, want, slices.Equal) {
		t.Errorf("got %v, want %v", header, want)
	}
}

func TestAnOutageIsRefusedAndThenOver(t *testing.T) {
	direct := newRig(t)
	postgres, err := wirefault.StartPostgres(direct.DatabaseURL)
	must(t, err)
	t.Cleanup(postgres.Close)
	r := direct.another(func(c *Config) { c.Pool = testenv.Pool(t, postgres.URL()) }, nil)
	healthy := func() bool { return r.handler.Health(t.Context()) == nil }
	refused := func() {
		t.Helper()
		if a := r.post("/submit/tasks.echo", "{}", key, "k").refused(503, request.CodeUnavailable); a.header.Get("Retry-After") == "" || healthy() {
			t.Errorf("no Retry-After in %v, or the handler is healthy", a.header)
		}
	}
	cut := postgres.Cut()
	refused()
	cut.Stop()
	testenv.Eventually(t, "health", healthy)

	r.NATS.Stop()
	testenv.Eventually(t, "the connection to break", func() bool { return !r.Conn.IsConnected() })
	refused()
	r.get("/tasks/k").want(200)
	r.post("/tasks/k/signals/s", "1").receipt("stored")
	must(t, r.NATS.Start())
	testenv.Eventually(t, "health", healthy)
	r.post("/submit/tasks.echo", "{}", key, "after").want(202)
	if stored := len(r.Messages("TASKS")); stored != 1 {
		t.Errorf("%d tasks were stored, want only the last", stored)
	}
}
