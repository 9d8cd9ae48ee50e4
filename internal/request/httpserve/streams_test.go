package httpserve

import (
	"context"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/semel/semel/internal/request/httpwait"
	"github.com/semel/semel/internal/testing/testenv"
)

// leanStream returns the body of a stream whose connection has been taken, and which rest goes on to write.
func leanStream(t *testing.T, grace time.Duration, rest func(http.ResponseWriter, *http.Request)) (body io.ReadCloser, shutDown func()) {
	t.Helper()
	taken := make(chan bool, 1)
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "text/event-stream")
		_, _ = io.WriteString(w, "first ")
		taken <- http.NewResponseController(w).Flush() == nil && w.(*leanWriter).conn != nil
		rest(w, r)
	}))
	wait := LeanStreams(server.Config, grace)
	server.Start()
	t.Cleanup(server.Close)
	response, err := server.Client().Get(server.URL) //nolint:noctx // The cleanup closes it.
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = response.Body.Close() })
	if !testenv.Receive(t, "the first flush", taken) || !response.Close {
		t.Fatal("the connection was not taken, or the client was not told that it will close")
	}
	return response.Body, func() { _ = server.Config.Shutdown(context.Background()); wait() }
}

func TestALeanStreamArrivesWholeThroughAShutdown(t *testing.T) {
	t.Parallel()
	pieces, stopping, written := []string{"a", "", strings.Repeat("b", 100_000), "c", "d"}, make(chan struct{}), make(chan struct{})
	body, shutDown := leanStream(t, time.Hour, func(w http.ResponseWriter, r *http.Request) {
		defer close(written)
		r.Context().Value(http.ServerContextKey).(*http.Server).RegisterOnShutdown(func() { close(stopping) })
		for range 2 { // The second has nothing to send, and an empty chunk would be the end.
			_, _ = io.WriteString(w, "!")
			_, _ = http.NewResponseController(w).Flush(), http.NewResponseController(w).Flush()
		}
		<-stopping
		for _, piece := range pieces {
			_, _ = io.WriteString(w, piece)
		}
	})
	if _, err := io.ReadFull(body, make([]byte, len("first !!"))); err != nil {
		t.Fatal(err)
	}
	waited := make(chan bool, 1)
	go func() {
		shutDown()
		select {
		case <-written:
			waited <- true
		default:
			waited <- false
		}
	}()
	if got, err := io.ReadAll(body); err != nil || string(got) != strings.Join(pieces, "") {
		t.Errorf("read %d bytes, and then %v", len(got), err)
	}
	if !testenv.Receive(t, "the shutdown", waited) {
		t.Error("the shutdown did not wait for the stream")
	}
}

func TestALeanStreamOutlastsNeitherTheGraceNorItsClient(t *testing.T) {
	t.Parallel()
	left := make(chan struct{})
	body, shutDown := leanStream(t, time.Millisecond, func(_ http.ResponseWriter, r *http.Request) {
		<-r.Context().Done()
		close(left)
	})
	shutDown()
	_ = body.Close()
	testenv.Receive(t, "the end of the request's context", left)
}

func TestALeanStreamGivesUpOnAClientThatStopsReading(t *testing.T) {
	t.Parallel()
	failed := make(chan error, 1)
	leanStream(t, time.Hour, func(w http.ResponseWriter, _ *http.Request) {
		var err error
		for out, piece := httpwait.NewLastingWriter(w, 50*time.Millisecond), make([]byte, 1<<20); err == nil; {
			_, err = out.Write(piece)
		}
		failed <- err
	})
	if err := testenv.Receive(t, "a failed write", failed); !errors.Is(err, os.ErrDeadlineExceeded) {
		t.Errorf("the write failed with %v", err)
	}
}

func TestALeanStreamThatIsAbortedDoesNotLookWhole(t *testing.T) {
	t.Parallel()
	body, _ := leanStream(t, time.Hour, func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) })
	if _, err := io.ReadAll(body); err == nil {
		t.Error("the stream ended with no error")
	}
}
