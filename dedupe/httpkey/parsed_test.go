package httpkey_test

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/semel/semel/dedupe/httpkey"
	"github.com/semel/semel/internal/testing/testenv"
)

// behindParser is a service whose outer middleware parses forms, with their files on disk.
func behindParser(t *testing.T, cfg httpkey.Config, handler http.HandlerFunc) *service {
	s := serve(t, cfg, handler)
	next := s.server.Config.Handler
	s.server.Config.Handler = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_ = r.ParseMultipartForm(0) // It parses a URL-encoded form too.
		next.ServeHTTP(w, r)
	})
	return s
}

func TestAFormThatWasParsedOutsideStillCounts(t *testing.T) {
	t.Parallel()
	s := behindParser(t, httpkey.Config{}, created)
	cases := map[string]struct{ first, retry, other sample }{
		"form":        {form("sku=a&n=1"), form("n=1&sku=a"), form("sku=b&n=1")},
		"then empty":  {form("sku=a"), form("sku=a"), form("")},
		"first empty": {form(""), form(""), form("sku=a")},
		"field":       {parts("sku=a", "n=1"), parts("n=1", "sku=a"), parts("sku=b", "n=1")},
		"file":        {parts("f@x=1"), parts("f@x=1"), parts("f@x=2")},
		"file's name": {parts("f@x=1"), parts("f@x=1"), parts("f@y=1")},
	}
	for name, c := range cases {
		s.postAs(name, c.first).is(t, http.StatusCreated, "")
		if other := s.postAs(name, c.other); other.status != http.StatusUnprocessableEntity {
			t.Errorf("%s: the other request got %d", name, other.status)
		}
		if again := s.postAs(name, c.retry); !again.replayed() {
			t.Errorf("%s: the retry got %d %s", name, again.status, again.body)
		}
	}
	s.expect(len(cases), len(cases))
}

func TestAParsedFormIsAConflictWhileAnotherRuns(t *testing.T) {
	t.Parallel()
	g := newGate(t)
	s := behindParser(t, httpkey.Config{}, func(w http.ResponseWriter, r *http.Request) { g.pass(); created(w, r) })
	first := later(func() answer { return s.postAs("k", form("sku=a")) })
	<-g.reached
	s.postAs("k", form("sku=b")).is(t, http.StatusUnprocessableEntity, "key_reused")
	g.open()
	(<-first).is(t, http.StatusCreated, "")
}

func TestAParsedFormHasItsKey(t *testing.T) {
	t.Parallel()
	for _, optional := range []bool{false, true} {
		s := behindParser(t, httpkey.Config{Key: httpkey.KeyFromBody("id"), Optional: optional}, echoKey)
		if got, again := s.postAs("", form("id=e1")), s.postAs("", form("id=e1")); got.body != "e1" || !again.replayed() {
			t.Errorf("optional %t: got %d %s and then %d", optional, got.status, got.body, again.status)
		}
	}
}

func TestAParsedUploadReachesTheHandlerWhateverItsSize(t *testing.T) {
	t.Parallel()
	s := behindParser(t, httpkey.Config{MaxRequestBytes: 100}, func(w http.ResponseWriter, r *http.Request) {
		file, _, err := r.FormFile("f")
		testenv.Must(t, err)
		defer file.Close()
		must(fmt.Fprint(w, len(must(io.ReadAll(file))), len(must(io.ReadAll(r.Body)))))
	})
	upload := parts("f@x=" + strings.Repeat("0", 1000))
	chunked := io.MultiReader(strings.NewReader(upload.body))
	if got := s.send(t.Context(), "POST /orders", "k", chunked, upload.header...); got.body != "1000 0" {
		t.Errorf("got %d %s", got.status, got.body)
	}
}

func TestAParsedFormIsNoRepeatOfAnEmptyBody(t *testing.T) {
	t.Parallel()
	direct := serve(t, httpkey.Config{}, created)
	parsing := behindParser(t, httpkey.Config{Pool: direct.pool}, created)
	direct.postAs("empty first", sample{}).is(t, http.StatusCreated, "")
	parsing.postAs("empty first", form("sku=a")).is(t, http.StatusUnprocessableEntity, "key_reused")
	parsing.postAs("form first", form("sku=a")).is(t, http.StatusCreated, "")
	direct.postAs("form first", sample{}).is(t, http.StatusUnprocessableEntity, "key_reused")
}
