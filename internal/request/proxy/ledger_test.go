package proxy_test

import (
	"encoding/json"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/semel/semel/internal/request/proxy"
	"github.com/semel/semel/internal/testing/testenv"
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

	// The release refuses any other member, and sends every value of a header.
	var released struct {
		Status int         `json:"status"`
		Header http.Header `json:"header"`
		Base64 []byte      `json:"body_base64"`
	}
	decoder := json.NewDecoder(strings.NewReader(testenv.Value[string](r.Env, `SELECT convert_from(output, 'UTF8') FROM semel.journal_effects WHERE key = '/'`)))
	decoder.DisallowUnknownFields()
	check(t, decoder.Decode(&released))
	for name, values := range released.Header {
		if len(values) == 0 {
			delete(released.Header, name)
		} else if name != "Content-Encoding" && name != "Content-Length" && name != "Content-Type" && name != "Date" {
			t.Errorf("the release would send %s", name)
		}
	}
	output, err := json.Marshal(released)
	check(t, err)
	r.Exec(`UPDATE semel.journal_effects SET output = $1 WHERE key = '/'`, output)
	r.send("POST /", "/", "", 200, zipped)
}
