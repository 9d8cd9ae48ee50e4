package httptasks

import (
	"context"
	"encoding/json"
	"errors"
	"maps"
	"net/http"
	"os"
	"reflect"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/google/jsonschema-go/jsonschema"
	"go.yaml.in/yaml/v3"

	"github.com/semel/semel"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/request"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/progress"
	"github.com/semel/semel/tasks"
)

type specResponse struct {
	Ref     string `json:"$ref"`
	Headers map[string]json.RawMessage
	Content map[string]struct {
		Schema *jsonschema.Schema
		Events map[string]*jsonschema.Schema `json:"x-events"`
	}
}

// spec is the OpenAPI file, and what has been seen of it.
type spec struct {
	Paths      map[string]map[string]struct{ Responses map[string]specResponse }
	Components struct {
		Responses map[string]specResponse
		Schemas   map[string]*jsonschema.Schema
	}

	t    *testing.T
	mu   sync.Mutex
	seen map[string]bool
}

func readSpec(t *testing.T) *spec {
	file, err := os.ReadFile("../../docs/openapi.yaml")
	must(t, err)
	var tree any
	must(t, yaml.Unmarshal([]byte(strings.ReplaceAll(string(file), "#/components/schemas/", "#/$defs/")), &tree))
	asJSON, err := json.Marshal(tree)
	must(t, err)
	s := &spec{t: t, seen: map[string]bool{}}
	must(t, json.Unmarshal(asJSON, s))
	for _, schema := range s.Components.Schemas {
		schema.AdditionalProperties = &jsonschema.Schema{Not: &jsonschema.Schema{}} // Clients must allow them, but the file lists all.
	}
	return s
}

func (s *spec) response(route, method, status string) (specResponse, bool) {
	response, listed := s.Paths[route][strings.ToLower(method)].Responses[status]
	if name, shared := strings.CutPrefix(response.Ref, "#/components/responses/"); shared {
		response, listed = s.Components.Responses[name]
	}
	return response, listed
}

func (s *spec) validate(what string, schema *jsonschema.Schema, data []byte) {
	s.t.Helper()
	s.mu.Lock()
	defer s.mu.Unlock()
	s.seen[what] = true
	if schema == nil || schema.Type == "string" {
		return
	}
	resolved, err := (&jsonschema.Schema{Ref: schema.Ref, Defs: s.Components.Schemas}).Resolve(nil)
	must(s.t, err)
	var value any
	if err = json.Unmarshal(data, &value); err == nil {
		err = resolved.Validate(value)
	}
	if err != nil {
		s.t.Errorf("%s is not as the OpenAPI file says: %v: %.300s", what, err, data)
	}
}

func (s *spec) check(method, path string, resp *http.Response, body []byte) {
	s.t.Helper()
	if method == http.MethodHead {
		return
	}
	path, _, _ = strings.Cut(path, "?")
	response, what := s.Components.Responses["Problem"], "the answer to no route"
	listed := resp.StatusCode == http.StatusNotFound || resp.StatusCode == http.StatusMethodNotAllowed
	for route, methods := range s.Paths {
		_, takes := methods[strings.ToLower(method)]
		if takes && regexp.MustCompile("^"+regexp.MustCompile(`{\w+}`).ReplaceAllString(route, "[^/]+")+"$").MatchString(path) {
			response, listed = s.response(route, method, strconv.Itoa(resp.StatusCode))
			what = method + " " + route + " " + strconv.Itoa(resp.StatusCode)
		}
	}
	contentType := resp.Header.Get("Content-Type")
	content, typeListed := response.Content[contentType]
	if !listed || !typeListed && (len(response.Content) > 0 || len(body) > 0) {
		s.t.Errorf("the OpenAPI file lacks %s (%s), as %q: %.300s", what, resp.Status, contentType, body)
	}
	for name := range response.Headers {
		if resp.Header.Get(name) == "" {
			s.t.Errorf("%s has no %s", what, name)
		}
	}
	s.validate(what+" "+contentType, content.Schema, body)
}

func (s *spec) events() map[string]*jsonschema.Schema {
	response, _ := s.response("/tasks/{key}/events", "GET", "200")
	return response.Content["text/event-stream"].Events
}

func (s *spec) checkEvent(e event) {
	s.t.Helper()
	if schema := s.events()[e.name]; schema != nil {
		s.validate("event "+e.name, schema, []byte(e.data))
	} else if e.name != "" {
		s.t.Errorf("the OpenAPI file lacks the event %s", e.name)
	}
}

// unseen lists the answers and events that the file has, and the handler has not given.
func (s *spec) unseen() (all []string) {
	for route, methods := range s.Paths {
		for method, operation := range methods {
			delete(operation.Responses, "401") // The tests of `semel serve` see those.
			for status := range operation.Responses {
				what := strings.ToUpper(method) + " " + route + " " + status + " "
				response, _ := s.response(route, method, status)
				for contentType := range response.Content {
					all = append(all, what+contentType)
				}
				if len(response.Content) == 0 {
					all = append(all, what)
				}
			}
		}
	}
	for name := range s.events() {
		all = append(all, "event "+name)
	}
	return slices.DeleteFunc(all, func(what string) bool { return s.seen[what] })
}

func TestOpenAPIHasTheRoutesAndTheMembers(t *testing.T) {
	t.Parallel()
	s := readSpec(t)
	listed, served := map[string]bool{}, map[string]bool{}
	for route, methods := range s.Paths {
		for method := range methods {
			listed[strings.ToUpper(method)+" "+route] = true
		}
	}
	for _, route := range routes {
		served[route.method+" "+route.path] = true
	}
	for name, value := range map[string]any{
		"Accepted": accepted{}, "State": shownState{}, "Wait": tasks.Wait{}, "Unread": tasks.Unread{}, "Progress": shownProgress{}, "Receipt": tasks.Receipt{},
	} {
		for member := range s.Components.Schemas[name].Properties {
			listed[name+"."+member] = true
		}
		for _, field := range reflect.VisibleFields(reflect.TypeOf(value)) {
			member, _, _ := strings.Cut(field.Tag.Get("json"), ",")
			served[name+"."+member] = true
		}
	}
	if !maps.Equal(listed, served) {
		t.Errorf("the file has %q, and the handler %q", slices.Sorted(maps.Keys(listed)), slices.Sorted(maps.Keys(served)))
	}
}

// everyRoute sends a request to each route, of which the path's parts are the name.
func (r *rig) everyRoute(name string, check func(answer), headers ...string) {
	r.t.Helper()
	for _, route := range routes {
		path := strings.NewReplacer("{subject}", "tasks."+name, "{key}", name, "{name}", name).Replace(route.path)
		check(r.do(route.method, path, strings.NewReader("{}"), append([]string{key, "k"}, headers...)...))
	}
}

func TestTheHandlerGivesEveryAnswerOfOpenAPI(t *testing.T) {
	r := newRig(t)
	second := make(chan struct{})
	var runs atomic.Int32
	r.work(func(w *consumer.Worker) {
		consumer.HandleLong(w, "tasks.fickle", func(ctx context.Context, _ *consumer.LongTask[struct{}]) (int, error) {
			run := int(runs.Add(1))
			if err := progress.Write(ctx, "run", run); err != nil || run > 1 {
				return run, err
			}
			select {
			case <-second:
			case <-ctx.Done():
			}
			return 0, semel.Definite(errors.New("try again"))
		})
	})
	refused := func(status int, code request.Code) func(answer) {
		return func(a answer) { a.t.Helper(); a.refused(status, code) }
	}
	r.everyRoute("%00", func(a answer) { a.want(400) })
	r.everyRoute("x", refused(403, request.CodeNoScope), "User", "stranger")
	r.another(func(c *Config) { c.Schema = "absent" }, nil).everyRoute("x", refused(500, request.CodeFailed))
	closed := testenv.Pool(t, r.DatabaseURL)
	closed.Close()
	r.another(func(c *Config) { c.Pool = closed }, nil).everyRoute("x", refused(503, request.CodeUnavailable))
	small := r.another(func(c *Config) { c.MaxRequestBytes = 1 }, nil)
	for _, path := range []string{"/submit/tasks.x", "/tasks/k/signals/s", "/tasks/k/messages/m", "/tasks/k/cancel"} {
		small.post(path, "{}", key, "k").refused(413, request.CodeRequestTooLarge)
	}

	r.post("/submit/tasks.echo", `{"id":"a"}`, key, "a", "Prefer", waitLong).is(`{"id":"a"}`)
	r.post("/submit/tasks.echo", `{"id":"b"}`, key, "a").refused(422, request.CodeConflict)
	r.post("/submit/tasks.bytes", "\xff\x00", key, "bytes", "Prefer", waitLong, "Content-Type", typeBytes).is("\xff\x00")
	r.get("/tasks/bytes").want(200, `"result_base64":"/wA="`)
	r.post("/submit/nowhere.x", `{}`, key, "n").refused(404, request.CodeNoStream, "nowhere.x")
	r.post("/submit/tasks.hold", `{}`, key, "h", "Prefer", waitLong).refused(502, request.CodeHeld)
	r.post("/tasks/c/cancel", "").receipt("stored")
	r.post("/submit/tasks.echo", `{"id":"a"}`, key, "c", "Prefer", waitLong).refused(410, request.CodeGivenUp, "cancelled")
	r.post("/tasks/full/signals/s", "1").receipt("stored")
	for i := range 16 {
		r.post("/tasks/full/messages/m", `"`+strings.Repeat("x", 1<<20-2)+`"`, key, strconv.Itoa(i)).receipt("stored")
	}
	r.post("/tasks/full/messages/m", "1", key, "last").refused(429, request.CodeMailboxFull)

	r.post("/submit/tasks.fickle", `{}`, key, "f").want(202)
	events := r.follow("/tasks/f/events")
	events.until("progress", `{"stream":"run","index":0,"value":1}`)
	close(second)
	events.until("reset", `{"stream":"run","index":0}`)
	events.until("progress", `{"stream":"run","index":0,"value":2}`)
	last := events.until("result", `"result":2`)
	// The status of a stream does not wait long for Postgres, so a reader may get the result once more.
	testenv.Eventually(t, "a 204", func() bool { return r.get("/tasks/f/events", "Last-Event-ID", last.id).status == 204 })

	events = r.follow("/tasks/p/events")
	events.until("state", `"unknown"`)
	must(t, consumer.Submit(t.Context(), r.JS, "private.echo", "p", order{ID: "secret"}))
	if e, _ := events.nextEvent(); e.name != "problem" || !strings.Contains(e.data, string(request.CodeSubjectForbidden)) {
		t.Errorf("the reader of a key that turns out to be private got %v", e)
	}
	events.ends()

	if unseen := r.spec.unseen(); len(unseen) > 0 {
		t.Errorf("the handler never gave %q", unseen)
	}
}
