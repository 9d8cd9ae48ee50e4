package httpkey_test

import (
	"net/http"
	"testing"

	"github.com/semel/semel/dedupe/httpkey"
	"github.com/semel/semel/internal/request"
)

func TestAnUnmarkedResponseIsDecodedOnlyIfItVaries(t *testing.T) {
	t.Parallel()
	s, zipped := serve(t, httpkey.Config{}, created), compress("gzip", "receipt")
	s.server.Client().Transport.(*http.Transport).DisableCompression = true
	s.post("k", "").is(t, http.StatusCreated, "")
	for vary, want := range map[string]string{"Origin": zipped, "Origin, accept-encoding": "receipt"} {
		released := request.Stored{Status: http.StatusOK, Header: http.Header{"Content-Encoding": {"gzip"}, "Vary": {vary}}, Body: []byte(zipped)}
		must(s.pool.Exec(t.Context(), `UPDATE semel.task_keys SET result = $1`, released.Encode(request.FormatHTTP)))
		if again := s.post("k", ""); again.body != want {
			t.Errorf("with Vary: %s, got %q, want %q", vary, again.body, want)
		}
	}
}
