package main

import (
	"bufio"
	"bytes"
	"context"
	"io"
	"net/http"
	"regexp"
	"strings"
	"testing"

	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/migrations"
)

// uiStart runs a console until the test ends, and returns its URL.
func uiStart(t *testing.T, serve func(ctx context.Context, env *testenv.Env, out io.Writer) bool) string {
	t.Parallel()
	env := testenv.New(t)
	if err := migrations.Up(t.Context(), env.Pool, ""); err != nil {
		t.Fatal(err)
	}
	printed, out := io.Pipe()
	ended := make(chan bool, 1)
	go func() {
		defer out.Close()
		ended <- serve(t.Context(), env, out)
	}()
	t.Cleanup(func() {
		if !testenv.Receive(t, "the console's end", ended) {
			t.Error("the console ended with an error")
		}
	})
	line, _ := bufio.NewReader(printed).ReadString('\n')
	return regexp.MustCompile(`http://\S+`).FindString(line)
}

func uiStartCommand(t *testing.T, args ...string) string {
	return uiStart(t, func(ctx context.Context, env *testenv.Env, out io.Writer) bool {
		args = append([]string{"ui", "--listen", "127.0.0.1:0", "--database-url", env.DatabaseURL, "--nats-url", env.NATS.URL()}, args...)
		return run(ctx, args, nil, out, t.Output()) == 0
	})
}

func uiWant(t *testing.T, url string, prepare func(*http.Request), status int, text string) {
	t.Helper()
	req, err := http.NewRequestWithContext(t.Context(), http.MethodGet, url, nil)
	if err != nil {
		t.Fatal(err)
	}
	if req.Close = true; prepare != nil {
		prepare(req)
	}
	resp, err := (&http.Client{Transport: &http.Transport{}}).Do(req)
	if err != nil {
		t.Fatal(err)
	}
	defer resp.Body.Close()
	if body, _ := io.ReadAll(resp.Body); resp.StatusCode != status || !strings.Contains(string(body), text) {
		t.Errorf("%s: status %d, want %d and %q: %s", url, resp.StatusCode, status, text, body)
	}
}

func TestUIOnLoopbackPrintsARandomToken(t *testing.T) {
	url := uiStart(t, func(ctx context.Context, env *testenv.Env, out io.Writer) bool {
		return serveConsole(ctx, env.Pool, env.JS, "semel", "127.0.0.1:0", out) == nil
	})
	uiWant(t, url, nil, http.StatusOK, "Nothing waits for a person")
	uiWant(t, url+"confirm?action=discard", nil, http.StatusOK, "dry run")
	uiWant(t, url, func(r *http.Request) { r.URL.User = nil }, http.StatusUnauthorized, "token")
	uiWant(t, url, func(r *http.Request) { r.SetBasicAuth("ada", "") }, http.StatusUnauthorized, "token")
	uiWant(t, url, func(r *http.Request) { r.Host = "other.example" }, http.StatusForbidden, "--host")
}

func TestUIReadOnly(t *testing.T) {
	url := uiStartCommand(t, "--read-only")
	uiWant(t, url, nil, http.StatusOK, "Read-only")
	uiWant(t, url+"confirm?action=discard", nil, http.StatusForbidden, "read-only")
}

func TestUIToken(t *testing.T) {
	const token = "a-token-for-this-test"
	url := uiStartCommand(t, "--token", token, "--host", "ops.example")
	as := func(password, host string) func(*http.Request) {
		return func(r *http.Request) { r.SetBasicAuth("grace", password); r.Host = host }
	}
	uiWant(t, url, nil, http.StatusUnauthorized, "token")
	uiWant(t, url+"?token="+token, nil, http.StatusUnauthorized, "token")
	uiWant(t, url, as("", "localhost"), http.StatusUnauthorized, "token")
	uiWant(t, url, as(token[1:], "localhost"), http.StatusUnauthorized, "token")
	uiWant(t, url, as(token, "ops.example"), http.StatusOK, "grace")
	uiWant(t, url, as(token, "other.example"), http.StatusForbidden, "host")
	uiWant(t, url, func(r *http.Request) { r.Header.Set("Authorization", "Bearer "+token) }, http.StatusOK, "Overview")
}

func TestUIRefusesToOpenUpWithoutAToken(t *testing.T) {
	t.Setenv("SEMEL_UI_TOKEN", "")
	// With the context ended, a missing guard shows as another error, and nothing is served.
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	for args, want := range map[string]string{
		"--listen :0":                             "needs a token",
		"--listen 0.0.0.0:0":                      "needs a token",
		"--listen [::]:0":                         "needs a token",
		"--listen 127.0.0.1:0 --host ops.example": "needs a token",
		"--listen 127.0.0.1:0 --token short":      "at least 16",
		"--listen nonsense":                       "address",
	} {
		var stderr bytes.Buffer
		if status := run(ctx, strings.Fields("ui "+args), nil, io.Discard, &stderr); status != exitUsage || !strings.Contains(stderr.String(), want) {
			t.Errorf("ui %s: status %d and %q, want %d and %q", args, status, stderr.String(), exitUsage, want)
		}
	}
}

func TestUIReportsABrokerThatIsDownAndConnectsWhenItCan(t *testing.T) {
	o := newOpShell(t)
	o.Park("permanent")
	o.NATS.Stop()
	printed, out := io.Pipe()
	ended := make(chan int, 1)
	go func() {
		defer out.Close()
		ended <- run(t.Context(), []string{"ui", "--listen", "127.0.0.1:0", "--database-url", o.DatabaseURL, "--nats-url", o.NATS.URL()}, nil, out, t.Output())
	}()
	t.Cleanup(func() { testenv.Receive(t, "the console's end", ended) })
	line, _ := bufio.NewReader(printed).ReadString('\n')
	url := regexp.MustCompile(`http://\S+`).FindString(line)
	uiWant(t, url+"doctor", nil, http.StatusOK, "not connected")
	uiWant(t, url, nil, http.StatusOK, "no answer")

	devMust(t, o.NATS.Start())
	client := http.Client{Transport: &http.Transport{DisableKeepAlives: true}}
	testenv.Eventually(t, "the console to connect", func() bool {
		resp, err := client.Get(url + "doctor")
		devMust(t, err)
		defer resp.Body.Close()
		page, _ := io.ReadAll(resp.Body)
		return strings.Contains(string(page), "JetStream answers")
	})
}
