package httpkey_test

import (
	"crypto/tls"
	"io"
	"net/http"
	"net/http/httptest"
	"testing"

	"golang.org/x/net/http2"

	"github.com/semel/semel"
	"github.com/semel/semel/dedupe/httpkey"
)

// answeringWithFrames starts an HTTP/2 server that gives each whole request to answer.
func answeringWithFrames(t *testing.T, answer func(f *http2.Framer, stream uint32) error) *httptest.Server {
	server := httptest.NewUnstartedServer(nil)
	server.EnableHTTP2 = true
	server.Config.TLSNextProto = map[string]func(*http.Server, *tls.Conn, http.Handler){"h2": func(_ *http.Server, conn *tls.Conn, _ http.Handler) {
		_, err := io.ReadFull(conn, make([]byte, len(http2.ClientPreface)))
		framer := http2.NewFramer(conn, conn)
		if err == nil {
			err = framer.WriteSettings()
		}
		for err == nil {
			var frame http2.Frame
			frame, err = framer.ReadFrame()
			if data, ok := frame.(*http2.DataFrame); ok && data.StreamEnded() {
				err = answer(framer, data.StreamID)
			}
		}
	}}
	server.StartTLS()
	t.Cleanup(server.Close)
	t.Cleanup(server.CloseClientConnections)
	return server
}

func TestAStreamThatTheServerDidNotProcessIsDefinite(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		answer func(f *http2.Framer, stream uint32) error
		want   semel.Class
	}{
		"refused":      {func(f *http2.Framer, s uint32) error { return f.WriteRSTStream(s, http2.ErrCodeRefusedStream) }, semel.ClassDefinite},
		"GOAWAY below": {func(f *http2.Framer, _ uint32) error { return f.WriteGoAway(0, http2.ErrCodeNo, nil) }, semel.ClassDefinite},
		"GOAWAY below, with an error": {
			func(f *http2.Framer, _ uint32) error { return f.WriteGoAway(0, http2.ErrCodeEnhanceYourCalm, nil) }, semel.ClassDefinite,
		},
		"cancelled": {func(f *http2.Framer, s uint32) error { return f.WriteRSTStream(s, http2.ErrCodeCancel) }, semel.ClassUnknown},
		"GOAWAY that includes it": {func(f *http2.Framer, s uint32) error {
			_ = f.WriteGoAway(s, http2.ErrCodeNo, []byte("REFUSED_STREAM"))
			return io.EOF
		}, semel.ClassUnknown},
	} {
		t.Run(name, func(t *testing.T) {
			server := answeringWithFrames(t, c.answer)
			wantClass(t, call(t.Context(), &httpkey.Transport{Base: server.Client().Transport}, "POST", server.URL, "{}"), c.want)
		})
	}
}
