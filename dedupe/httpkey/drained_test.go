package httpkey_test

import (
	"bytes"
	"compress/gzip"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/semel/semel"
	"github.com/semel/semel/dedupe/httpkey"
)

func TestABodyThatWasReadOutsideIsAnErrorOfTheServer(t *testing.T) {
	t.Parallel()
	_, pool := database(t)
	drain := func(r *http.Request) { must(io.Copy(io.Discard, r.Body)) }
	pay := sample{body: `{"cents":500}` + "\n", header: []string{"Content-Type", "application/json"}}
	zipped := sample{body: compress("gzip", "{}"), header: []string{"Content-Encoding", "gzip"}}
	const declared, chunked, both = 1, 2, 3
	cases := map[string]struct {
		outer   func(*http.Request)
		sent    sample
		refused int
	}{
		"drained":             {drain, pay, both},
		"drained, of no type": {drain, sample{body: "500"}, both},
		"closed":              {func(r *http.Request) { _ = r.Body.Close() }, pay, both},
		"dropped":             {func(r *http.Request) { r.Body = http.NoBody }, pay, both},
		"wrapped and drained": {func(r *http.Request) { r.Body = http.MaxBytesReader(nil, r.Body, 100); drain(r) }, pay, both},
		"all but the newline": {func(r *http.Request) { must(io.CopyN(io.Discard, r.Body, int64(len(pay.body)-1))) }, pay, both},
		"its start":           {func(r *http.Request) { must(io.CopyN(io.Discard, r.Body, 12)) }, pay, declared},
		"no form, drained":    {func(r *http.Request) { _ = r.ParseForm(); drain(r) }, pay, both},
		"drained, then form":  {func(r *http.Request) { drain(r); _ = r.ParseForm() }, form("cents=500"), both},
		"its parts":           {func(r *http.Request) { must(r.MultipartReader()); drain(r) }, parts("cents=500"), both},

		"put back":     {func(r *http.Request) { r.Body = io.NopCloser(bytes.NewReader(must(io.ReadAll(r.Body)))) }, pay, 0},
		"decompressed": {func(r *http.Request) { r.Body = must(gzip.NewReader(r.Body)) }, zipped, 0},
		"empty":        {func(*http.Request) {}, sample{header: pay.header}, 0},
	}
	for _, http2 := range []bool{false, true} {
		var log bytes.Buffer
		keys := must(httpkey.New(httpkey.Config{
			Pool: pool, Name: "shop", Logger: slog.New(slog.NewTextHandler(&log, nil)), Scope: func(*http.Request) (string, error) { return "", nil },
		}))
		s := &service{t: t, server: httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			cases[r.Header.Get("Case")].outer(r)
			keys.Wrap(http.HandlerFunc(created)).ServeHTTP(w, r)
		}))}
		s.server.EnableHTTP2 = http2
		s.server.StartTLS()
		for name, c := range cases {
			for framing, body := range map[int]io.Reader{declared: strings.NewReader(c.sent.body), chunked: io.MultiReader(strings.NewReader(c.sent.body))} {
				got := s.send(t.Context(), "POST /orders", semel.NewKey(), body, append([]string{"Case", name}, c.sent.header...)...)
				if want := map[bool]int{true: 500, false: 201}[c.refused&framing != 0]; got.status != want && (want == 500 || c.refused == 0) {
					t.Errorf("%s, framing %d, HTTP/2 %t: got %d %s, want %d", name, framing, http2, got.status, got.body, want)
				}
			}
		}
		s.server.Close()
		if !strings.Contains(log.String(), "must put it back in r.Body") {
			t.Errorf("the log has no cause: %s", &log)
		}
	}
}
