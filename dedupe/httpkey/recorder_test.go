package httpkey_test

import (
	"io"
	"net/http"
	"testing"

	"github.com/semel/semel/dedupe/httpkey"
)

func TestAHandlerCannotChangeWhatItsClientAccepted(t *testing.T) {
	t.Parallel()
	s := serve(t, httpkey.Config{}, func(w http.ResponseWriter, r *http.Request) {
		r.Header.Del("Accept-Encoding") // As compressing middleware does, so that nothing inside compresses too.
		w.Header().Set("Content-Encoding", "gzip")
		must(io.WriteString(w, compress("gzip", "receipt")))
	})
	s.post("k", "", "Accept-Encoding", "gzip").is(t, http.StatusOK, "")
	if again := s.post("k", "", "Accept-Encoding", "identity"); again.body != "receipt" {
		t.Errorf("got %q", again.body)
	}
}
