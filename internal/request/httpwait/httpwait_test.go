package httpwait_test

import (
	"io"
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"github.com/semel/semel/internal/request/httpwait"
	"github.com/semel/semel/internal/testing/testenv"
)

func get(t *testing.T, http2 bool, handler http.HandlerFunc) *http.Response {
	server := httptest.NewUnstartedServer(handler)
	server.EnableHTTP2 = http2
	server.StartTLS()
	t.Cleanup(server.Close)
	resp, err := server.Client().Get(server.URL)
	if err != nil {
		t.Fatal(err)
	}
	return resp
}

func TestAWriteToAClientThatHasStoppedReadingFails(t *testing.T) {
	t.Parallel()
	for _, http2 := range []bool{false, true} {
		failed := make(chan error, 1)
		resp := get(t, http2, func(w http.ResponseWriter, r *http.Request) {
			_ = http.NewResponseController(w).Flush()
			_, err := httpwait.NewWriter(w, r, 200*time.Millisecond).Write(make([]byte, 64<<20))
			failed <- err
		})
		defer resp.Body.Close()
		if testenv.Receive(t, "the write to end", failed) == nil {
			t.Errorf("%s: 64 MiB were written to a client that reads nothing", resp.Proto)
		}
	}
}

func TestAPauseBetweenWritesIsNotTheClientsFault(t *testing.T) {
	t.Parallel()
	const patience = time.Second
	resp := get(t, true, func(w http.ResponseWriter, r *http.Request) {
		out := httpwait.NewWriter(w, r, patience)
		defer out.Finish()
		_, _ = io.WriteString(out, "before ")
		_ = http.NewResponseController(out).Flush()
		time.Sleep(patience * 3 / 2)
		_, _ = io.WriteString(out, "after")
	})
	defer resp.Body.Close()
	if got, err := io.ReadAll(resp.Body); string(got) != "before after" {
		t.Errorf("got %q, %v", got, err)
	}
}
