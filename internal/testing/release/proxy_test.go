//go:build deployment

package release_test

import (
	"bytes"
	"fmt"
	"io"
	"mime/multipart"
	"net/http"
	"net/http/httptest"
	"regexp"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/semel/semel/internal/dev/process"
	"github.com/semel/semel/internal/testing/testenv"
)

var proxyAddress = regexp.MustCompile(`Listening on (http://\S+),`)

func startProxy(t *testing.T, env *testenv.Env, p programs, upstream string) (url string) {
	proxy := testenv.Start(t, process.Options{Path: p.path("semel"), Env: env.Environ(),
		Args: []string{"proxy", "--upstream", upstream, "--listen", "127.0.0.1:0"}})
	testenv.Eventually(t, "the proxy to listen", func() bool { return proxyAddress.MatchString(proxy.Output()) })
	return proxyAddress.FindStringSubmatch(proxy.Output())[1]
}

// shareRequests has each release answer for what the other has stored, with a
// body whose bytes and content have different fingerprints.
func shareRequests(t *testing.T, old, current programs) {
	var calls atomic.Int64
	upstream := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/fails" {
			w.WriteHeader(http.StatusInternalServerError)
		}
		_, _ = fmt.Fprint(w, "call ", calls.Add(1))
	}))
	defer upstream.Close()
	var body bytes.Buffer
	form := multipart.NewWriter(&body)
	must(t, form.WriteField("a", "1"))
	must(t, form.Close())
	post := func(url, key, want string) {
		t.Helper()
		req, err := http.NewRequestWithContext(t.Context(), http.MethodPost, url, bytes.NewReader(body.Bytes()))
		must(t, err)
		req.Header = http.Header{"Idempotency-Key": {key}, "Content-Type": {form.FormDataContentType()}}
		resp, err := upstream.Client().Do(req)
		must(t, err)
		defer resp.Body.Close()
		if got, err := io.ReadAll(resp.Body); err != nil || !strings.Contains(string(got), want) {
			t.Errorf("key %s: got %s, %v; want %s", key, got, err, want)
		}
	}

	env := testenv.New(t)
	oldURL := startProxy(t, env, old, upstream.URL)
	post(oldURL+"/?b=1&a=2", "old", "call 1")
	post(oldURL+"/fails", "held by old", `"held"`)
	newURL := startProxy(t, env, current, upstream.URL) // It migrates.
	post(newURL+"/?b=1&a=2", "new", "call 3")
	post(newURL+"/fails", "held by new", `"held"`)
	for _, url := range []string{newURL, oldURL} {
		post(url+"/?b=1&a=2", "old", "call 1")
		post(url+"/?b=1&a=2", "new", "call 3")
		post(url+"/fails", "held by old", `"held"`)
		post(url+"/fails", "held by new", `"held"`)
	}
	if calls.Load() != 4 {
		t.Errorf("the upstream had %d calls, want 4", calls.Load())
	}
}
