package httptasks

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
	"github.com/semel/semel/await"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/request"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/progress"
)

func TestMain(m *testing.M) { testenv.Main(m) }

var must = testenv.Must

const (
	prefix   = "/api"
	key      = "Idempotency-Key"
	waitLong = "wait=60"
)

// rig is a handler below a prefix, whose callers are named by the header User. It holds
// every answer against the OpenAPI file.
type rig struct {
	*testenv.Env
	t       *testing.T
	handler *Handler
	server  *httptest.Server
	spec    *spec
}

func newRig(t *testing.T) *rig {
	t.Parallel()
	env := testenv.NewMigrated(t)
	env.Stream("TASKS", "tasks.>", "private.>")
	return (&rig{Env: env, t: t, spec: readSpec(t)}).another(nil, nil)
}

// another starts one more server for the same tasks.
func (r *rig) another(configure func(*Config), prepare func(*Handler, *http.Server)) *rig {
	cfg := Config{
		Pool: r.Pool, JetStream: r.JS, Subjects: []string{"tasks.>", "nowhere.*"}, Logger: testenv.Logger(r.t),
		Scope: func(r *http.Request) (string, error) {
			if user := r.Header.Get("User"); user != "stranger" {
				return user, nil
			}
			return "", errors.New("no session")
		},
	}
	if configure != nil {
		configure(&cfg)
	}
	handler, err := New(cfg)
	must(r.t, err)
	server := httptest.NewUnstartedServer(http.StripPrefix(prefix, handler))
	if prepare != nil {
		prepare(handler, server.Config)
	}
	server.Start()
	r.t.Cleanup(func() { handler.Close(); server.Close() })
	return &rig{r.Env, r.t, handler, server, r.spec}
}

type order struct {
	ID   string `json:"id"`
	Note string `json:"note,omitempty"`
}

// caseless is a codec for which letter case is only a matter of encoding.
type caseless struct{}

func (caseless) Marshal(v any) ([]byte, error)      { return json.Marshal(v) }
func (caseless) Unmarshal(data []byte, v any) error { return json.Unmarshal(data, v) }
func (caseless) Canonical(v any) ([]byte, error)    { return []byte(strings.ToLower(v.(order).ID)), nil }

func echo[T any](_ context.Context, _ pgx.Tx, task *consumer.Task[T]) (T, error) {
	return task.Data, nil
}

// talk writes each message of its mailbox as progress, until "bye". Its result is a signal.
func talk(ctx context.Context, _ *consumer.LongTask[struct{}]) (int, error) {
	for said := ""; said != "bye"; {
		var err error
		if said, err = await.Next[string](ctx, "chat", time.Hour); err != nil {
			return 0, err
		}
		if err := progress.Write(ctx, "heard", said); err != nil {
			return 0, err
		}
	}
	return await.Signal[int](ctx, "stars", time.Hour)
}

// work runs a worker with these handlers and more, until the test ends.
func (r *rig) work(more ...func(*consumer.Worker)) {
	w, err := consumer.New(consumer.Config{
		Pool: r.Pool, JetStream: r.JS, Stream: "TASKS", Name: "shop", Logger: testenv.Logger(r.t), MinBackoff: 10 * time.Millisecond,
	})
	must(r.t, err)
	consumer.Handle(w, "tasks.echo", echo[order])
	consumer.Handle(w, "private.echo", echo[order])
	consumer.Handle(w, "tasks.bytes", echo[[]byte])
	consumer.Handle(w, "tasks.fields.*", echo[order], consumer.Fields("id"))
	consumer.Handle(w, "tasks.fields.whole", echo[order])
	consumer.Handle(w, "tasks.caseless", echo[order], consumer.WithCodec(caseless{}))
	consumer.Handle(w, "tasks.nothing", echo[struct{}])
	consumer.Handle(w, "tasks.fail", func(context.Context, pgx.Tx, *consumer.Task[struct{}]) (int, error) {
		return 0, semel.Permanent(errors.New("table ledger_7 is missing"))
	})
	consumer.HandleLong(w, "tasks.hold", func(context.Context, *consumer.LongTask[struct{}]) (int, error) {
		return 0, semel.Unknown(errors.New("the bank did not answer"))
	})
	consumer.HandleLong(w, "tasks.talk", talk)
	consumer.HandleLong(w, "private.talk", talk)
	for _, add := range more {
		add(w)
	}
	r.run(w)
}

func (r *rig) run(w *consumer.Worker) {
	ended := make(chan error, 1)
	go func() { ended <- w.Run(r.t.Context()) }()
	r.t.Cleanup(func() { _ = testenv.Receive(r.t, "the worker's end", ended) })
}

// open sends a request, whose headers are pairs of a name and a value.
func (r *rig) open(method, path string, body io.Reader, headers ...string) *http.Response {
	r.t.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), 2*testenv.Timeout)
	r.t.Cleanup(cancel)
	req, err := http.NewRequestWithContext(ctx, method, r.server.URL, body)
	must(r.t, err)
	req.URL.Opaque, req.URL.RawQuery, _ = strings.Cut(prefix+path, "?") // Byte for byte.
	for i := 0; i < len(headers); i += 2 {
		req.Header.Add(headers[i], headers[i+1])
	}
	resp, err := r.server.Client().Do(req)
	must(r.t, err)
	return resp
}

type answer struct {
	t      *testing.T
	what   string
	status int
	header http.Header
	body   string
}

func (r *rig) do(method, path string, body io.Reader, headers ...string) answer {
	r.t.Helper()
	resp := r.open(method, path, body, headers...)
	defer resp.Body.Close()
	data, err := io.ReadAll(resp.Body)
	must(r.t, err)
	r.spec.check(method, path, resp, data)
	return answer{r.t, method + " " + path, resp.StatusCode, resp.Header, strings.TrimSpace(string(data))}
}

func (r *rig) get(path string, headers ...string) answer {
	r.t.Helper()
	return r.do(http.MethodGet, path, nil, headers...)
}

func (r *rig) post(path, body string, headers ...string) answer {
	r.t.Helper()
	return r.do(http.MethodPost, path, strings.NewReader(body), headers...)
}

func (a answer) want(status int, phrases ...string) answer {
	a.t.Helper()
	if a.status != status {
		a.t.Fatalf("%s: status %d, want %d: %.300s", a.what, a.status, status, a.body)
	}
	for _, phrase := range phrases {
		if !strings.Contains(a.body, phrase) {
			a.t.Fatalf("%s: no %s in %.300s", a.what, phrase, a.body)
		}
	}
	return a
}

func (a answer) refused(status int, code request.Code, phrases ...string) answer {
	a.t.Helper()
	return a.want(status, append(phrases, `"code":"`+string(code)+`"`)...)
}

func (a answer) is(body string) {
	a.t.Helper()
	if a.want(http.StatusOK); a.body != body {
		a.t.Fatalf("%s: got %.300s, want %s", a.what, a.body, body)
	}
}

func (a answer) receipt(status ...string) {
	a.t.Helper()
	for _, s := range status {
		if a.want(http.StatusOK); strings.Contains(a.body, `"receipt":"`+s+`"`) {
			return
		}
	}
	a.t.Fatalf("%s: got %s, want one of %q", a.what, a.body, status)
}

func (r *rig) awaitState(key, phrase string, headers ...string) {
	r.t.Helper()
	testenv.Eventually(r.t, key+" to have "+phrase, func() bool { return strings.Contains(r.get("/tasks/"+key, headers...).body, phrase) })
}

type event struct{ id, name, data, comment string }

type reader struct {
	*rig
	lines *bufio.Reader
	body  io.Closer
}

func (r *rig) follow(path string, headers ...string) reader {
	r.t.Helper()
	resp := r.open(http.MethodGet, path, nil, headers...)
	r.t.Cleanup(func() { _ = resp.Body.Close() })
	if resp.StatusCode != http.StatusOK || resp.Header.Get("X-Accel-Buffering") != "no" {
		r.t.Fatalf("GET %s: %s with %v", path, resp.Status, resp.Header)
	}
	r.spec.check(http.MethodGet, path, resp, nil)
	return reader{r, bufio.NewReader(resp.Body), resp.Body}
}

// next returns an event or a comment, or false at a clean end of the stream.
func (r reader) next() (e event, more bool) {
	r.t.Helper()
	for {
		line, err := r.lines.ReadString('\n')
		if errors.Is(err, io.EOF) && line == "" {
			return e, false
		}
		must(r.t, err)
		if line == "\n" {
			r.spec.checkEvent(e)
			return e, true
		}
		field, value, _ := strings.Cut(strings.TrimSuffix(line, "\n"), ": ")
		if into := map[string]*string{"id": &e.id, "event": &e.name, "data": &e.data, "": &e.comment}[field]; into != nil {
			*into = value
		}
	}
}

// until skips to the event of this name that has the phrase. It skips no progress.
func (r reader) until(name, phrase string) event {
	r.t.Helper()
	for {
		e, more := r.next()
		if e.name == name && strings.Contains(e.data+e.comment, phrase) {
			return e
		}
		if !more || e.name == "progress" {
			r.t.Fatalf("got %.200v, and want a %q with %s", e, name, phrase)
		}
	}
}

// nextEvent is next without the comments.
func (r reader) nextEvent() (e event, more bool) {
	r.t.Helper()
	for e, more = r.next(); more && e.name == ""; {
		e, more = r.next()
	}
	return e, more
}

func (r reader) ends() {
	r.t.Helper()
	if e, more := r.nextEvent(); more {
		r.t.Fatalf("got %.200v, and want the end", e)
	}
}
