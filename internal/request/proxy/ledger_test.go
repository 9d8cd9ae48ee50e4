package proxy_test

import (
	"fmt"
	"io"
	"net/http"
	"testing"
	"time"

	"github.com/semel/semel/internal/canon"
	"github.com/semel/semel/internal/request/proxy"
)

func TestTheLedgerGivesAnIdenticalRetryTheFirstResponse(t *testing.T) {
	r, zipped := start(t, proxy.Config{}), gzipped("receipt", "")
	r.inFrontOf(func(w http.ResponseWriter, req *http.Request) {
		w.Header().Set("Content-Encoding", "gzip")
		w.Header()["Vary"] = req.URL.Query()["vary"]
		_, _ = io.WriteString(w, zipped)
	}, time.Minute)
	for _, target := range []string{"/", "/?vary=Accept-Encoding"} {
		for range 2 {
			r.send("POST "+target, target, "", 200, zipped)
			r.Exec(`DELETE FROM semel.task_keys`) // As if the proxy had died before it stored the response.
		}
	}

	// Schema version 1 stored no mark.
	r.Exec(`UPDATE semel.journal_effects SET output = convert_to((convert_from(output, 'UTF8')::jsonb #- '{header,always-encoded}')::text, 'UTF8')`)
	r.send("POST /", "/", "", 200, zipped)
}

func TestCallsOfEverySchemaVersionStillMatch(t *testing.T) {
	r, zipped := start(t, proxy.Config{}), gzipped("order", "first")
	ofBytes, _ := canon.Fingerprint("POST /201", []byte(zipped))
	ofContent, _ := canon.Fingerprint("POST /201", []byte("order"))
	for key, c := range map[string]struct{ fingerprints, repeat string }{
		"1": {fmt.Sprintf(`"fingerprint":"%x"`, ofBytes), zipped},
		"2": {fmt.Sprintf(`"fingerprint":"%x","content":"%x"`, ofBytes, ofContent), gzipped("order", "second")},
		"3": {"", gzipped("order", "second")},
	} {
		first := r.send("POST /201", key, zipped, 201, "call", "Content-Encoding", "gzip").Body.String()
		if c.fingerprints != "" {
			input := []byte(`{"method":"POST","path":"/api/201",` + c.fingerprints + `}`)
			fingerprint, _ := canon.Fingerprint("proxy", input, "fingerprint")
			r.Exec(`UPDATE semel.journal_effects SET input = $2, fingerprint = $3 WHERE key = $1`, key, input, fingerprint)
		}
		r.Exec(`DELETE FROM semel.task_keys`)
		r.send("POST /201", key, gzipped("other", ""), 422, "key_reused", "Content-Encoding", "gzip")
		r.send("POST /201", key, c.repeat, 201, first, "Content-Encoding", "gzip")
	}
	r.calls(3)
}
