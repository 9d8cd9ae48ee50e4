package main

import (
	"bufio"
	"context"
	"io"
	"net/http"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/semel/semel/internal/testing/testenv"
)

func TestServeRefusesToStartOpen(t *testing.T) {
	env := testenv.New(t)
	for _, c := range []struct{ token, flags, want string }{
		{"", "--subjects tasks.>", "set SEMEL_TOKEN"},
		{" \n", "--subjects tasks.>", "set SEMEL_TOKEN"},
		{"short", "--subjects tasks.> --listen :0", "at least 16"},
		{"secret", "", `"subjects" not set`},
		{"secret", "--subjects tasks..a", "empty token"},
		{"secret", "--subjects tasks.> --max-readers 0", "above zero"},
		{"secret", "--subjects tasks.> --scope a --trust-scope", "none of the others"},
	} {
		t.Setenv("SEMEL_TOKEN", c.token)
		devRun(t.Context(), env, "", append([]string{"serve"}, strings.Fields(c.flags)...)...).require(t, exitUsage, c.want)
	}
	if addr := serveCommand(new(servers)).Flag("listen").DefValue; !strings.HasPrefix(addr, "127.0.0.1:") {
		t.Errorf("the default address is %s", addr)
	}
}

func TestServeNeedsItsTokenAndStopsWithAStreamOpen(t *testing.T) {
	t.Setenv("SEMEL_TOKEN", "secret\n")
	env := testenv.NewMigrated(t)
	env.Stream("TASKS", "tasks.>")
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	printed, out := io.Pipe()
	ended := make(chan int, 1)
	go func() {
		defer out.Close()
		ended <- run(ctx, []string{"serve", "--listen", "127.0.0.1:0", "--metrics", "127.0.0.1:0", "--subjects", "tasks.>", "--trust-scope",
			"--database-url", env.DatabaseURL, "--nats-url", env.NATS.URL()}, nil, out, out)
	}()
	lines := bufio.NewReader(printed)
	address := func() string {
		line, _ := lines.ReadString('\n')
		return regexp.MustCompile(`http://[\d.:]+`).FindString(line)
	}
	metrics, base := address(), address()
	go func() { _, _ = io.Copy(io.Discard, lines) }()
	send := func(method, authorization string) func(*http.Request) {
		return func(r *http.Request) {
			r.Method, r.Body = strings.ToUpper(method), io.NopCloser(strings.NewReader("{}"))
			r.Header = http.Header{"Authorization": {authorization}, "Idempotency-Key": {"k"}, "Semel-Scope": {`"ann"`}}
		}
	}

	spec, err := os.ReadFile("../../docs/openapi.yaml")
	testenv.Must(t, err)
	routes := regexp.MustCompile(`(?ms)^  (/\S+):\n    (get|post):.*?"401"`).FindAllStringSubmatch(string(spec), -1)
	if len(routes) != 6 {
		t.Errorf("%d routes of the OpenAPI file have a 401, want 6", len(routes))
	}
	for _, route := range routes {
		for _, wrong := range []string{"", "Bearer", "Bearer secre", "secret", "Basic secret"} {
			uiWant(t, base+route[1], send(route[2], wrong), 401, `"code":"unauthorized"`)
		}
	}
	uiWant(t, base+"/submit/tasks.a", send("POST", "bearer  secret"), 202, `"key":"k"`)
	if scope := env.Messages("TASKS")[0].Header.Get("Semel-Scope"); scope != "ann" {
		t.Errorf("the task's scope is %q", scope)
	}
	uiWant(t, base+"/submit/events.a", send("POST", "Bearer secret"), 403, "subject_forbidden")
	uiWant(t, metrics+"/healthz", nil, 200, "ok")
	uiWant(t, metrics+"/readyz", nil, 200, "ok")
	uiWant(t, metrics+"/metrics", nil, 200, `semel_reason="unauthorized"} 30`)
	uiWant(t, metrics+"/metrics", nil, 200, `semel_reason="subject_forbidden"} 1`)

	req, err := http.NewRequestWithContext(t.Context(), http.MethodGet, base+"/tasks/k/events", nil)
	testenv.Must(t, err)
	req.Header.Set("Authorization", "Bearer secret")
	req.Close = true
	resp, err := http.DefaultClient.Do(req)
	testenv.Must(t, err)
	defer resp.Body.Close()
	stop()
	if body, err := io.ReadAll(resp.Body); err != nil || resp.StatusCode != http.StatusOK {
		t.Errorf("the stream did not end cleanly: %s, %v, %s", resp.Status, err, body)
	}
	if status := testenv.Receive(t, "the command's end", ended); status != 0 {
		t.Errorf("status %d", status)
	}
}
