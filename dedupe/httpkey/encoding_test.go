package httpkey_test

import (
	"bytes"
	"compress/flate"
	"compress/gzip"
	"compress/zlib"
	"io"
	"mime/multipart"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/andybalholm/brotli"
	"github.com/klauspost/compress/zstd"

	"github.com/semel/semel/dedupe/httpkey"
)

// compress never gives the same gzip twice, as its header holds a time.
func compress(coding, s string) string {
	var b bytes.Buffer
	var w io.WriteCloser
	switch coding {
	case "gzip":
		z := gzip.NewWriter(&b)
		z.ModTime, w = time.Unix(int64(time.Now().Nanosecond())+1, 0), z
	case "deflate":
		w = zlib.NewWriter(&b)
	case "bare deflate":
		w = must(flate.NewWriter(&b, flate.BestSpeed))
	case "br":
		w = brotli.NewWriter(&b)
	case "zstd":
		w = must(zstd.NewWriter(&b))
	}
	must(io.WriteString(w, s))
	must(0, w.Close())
	return b.String()
}

type sample struct {
	query, body string
	header      []string
}

func encoded(coding, s string) sample {
	return sample{body: compress(coding, s), header: []string{"Content-Encoding", strings.TrimPrefix(coding, "bare ")}}
}

func form(s string) sample {
	return sample{body: s, header: []string{"Content-Type", "application/x-www-form-urlencoded"}}
}

// parts has a random boundary. A field is "name=value", and a file "name@file=content".
func parts(fields ...string) sample {
	var b bytes.Buffer
	w := multipart.NewWriter(&b)
	for _, field := range fields {
		name, value, _ := strings.Cut(field, "=")
		if name, file, isFile := strings.Cut(name, "@"); isFile {
			must(io.WriteString(must(w.CreateFormFile(name, file)), value))
		} else {
			must(0, w.WriteField(name, value))
		}
	}
	must(0, w.Close())
	return sample{body: b.String(), header: []string{"Content-Type", w.FormDataContentType()}}
}

func (r sample) gzipped() sample {
	return sample{r.query, compress("gzip", r.body), append([]string{"Content-Encoding", "GZIP"}, r.header...)}
}

func (r sample) cutShort() sample { return sample{r.query, r.body[:len(r.body)-20], r.header} }

func (s *service) postAs(key string, r sample) answer {
	return s.send(s.t.Context(), "POST /orders"+r.query, key, strings.NewReader(r.body), r.header...)
}

func TestARetryIsAReplayHoweverItIsEncoded(t *testing.T) {
	t.Parallel()
	const order = `{"sku":"a","n":1}`
	s := serve(t, httpkey.Config{Headers: []string{"Content-Type"}}, created)
	cases := map[string][2]sample{
		"gzip twice":       {encoded("gzip", order), encoded("gzip", order)},
		"gzip, then plain": {encoded("gzip", order), {body: `{"n":1.0, "sku":"a"}`}},
		"plain, then br":   {{body: order}, encoded("br", order)},
		"zstd and deflate": {encoded("zstd", "text"), encoded("deflate", "text")},
		"bare deflate":     {encoded("bare deflate", order), encoded("deflate", order)},
		"two codings":      {{body: order}, {body: compress("br", compress("gzip", order)), header: []string{"Content-Encoding", "x-gzip, br"}}},
		"byte order mark":  {{body: "\ufeff" + order}, {body: order}},
		"boundary":         {parts("a=1", "f@x.bin=\x00\xff"), parts("a=1", "f@x.bin=\x00\xff")},
		"order of parts":   {parts("a=1", "b=2"), parts("b=2", "a=1").gzipped()},
		"form":             {form("b=x+y&a=%c3%bc"), form("a=%C3%BC&b=x%20y")},
		"query":            {{query: "?b=x+y&a=1"}, {query: "?a=1&b=x%20y"}},
	}
	for name, c := range cases {
		first := s.postAs(name, c[0]).is(t, http.StatusCreated, "")
		for _, retry := range []sample{c[1], c[0]} {
			if again := s.postAs(name, retry); !again.replayed() || again.body != first.body {
				t.Errorf("%s: the retry got %d %s", name, again.status, again.body)
			}
		}
	}
	s.expect(len(cases), len(cases))
}

func TestOtherContentIsAConflictHoweverItIsEncoded(t *testing.T) {
	t.Parallel()
	s := serve(t, httpkey.Config{MaxRequestBytes: 4 << 10}, created)
	large, zipped := strings.Repeat("0", 1<<20), encoded("gzip", "text")
	for name, c := range map[string][2]sample{
		"gzip":               {encoded("gzip", `{"n":1}`), encoded("gzip", `{"n":2}`)},
		"past the inflation": {encoded("gzip", large+"1"), encoded("gzip", large+"2")},
		"not inflated":       {encoded("gzip", large), encoded("br", large)},
		"the same bytes":     {{body: zipped.body}, zipped},
		"not gzip":           {{body: "a", header: encoded("gzip", "").header}, {body: "b", header: encoded("gzip", "").header}},
		"field":              {parts("a=1"), parts("a=2")},
		"field's name":       {parts("a=1"), parts("b=1")},
		"file's name":        {parts("f@x=1"), parts("f@y=1")},
		"order of one name":  {parts("a=1", "a=2"), parts("a=2", "a=1")},
		"cut short":          {parts("a=1"), parts("a=1", "b=2").cutShort()},
		"form":               {form("a=1&a=2"), form("a=2&a=1")},
		"JSON sent as form":  {form(`{"s":"a+b"}`), form(`{"s":"a b"}`)},
		"query":              {{query: "?b=1&a=1"}, {query: "?b=1&a=2"}},
	} {
		s.postAs(name, c[0]).is(t, http.StatusCreated, "")
		if again := s.postAs(name, c[1]); again.status != http.StatusUnprocessableEntity {
			t.Errorf("%s: the other request got %d", name, again.status)
		}
	}
}

func TestAReplayIsInAnEncodingThatItsRequestCanRead(t *testing.T) {
	t.Parallel()
	s := serve(t, httpkey.Config{}, func(w http.ResponseWriter, r *http.Request) {
		coding := r.URL.Query().Get("coding")
		w.Header().Set("Content-Encoding", coding)
		w.Header().Set("Etag", `"v1"`)
		must(io.WriteString(w, compress(coding, "receipt")))
	})
	s.server.Client().Transport.(*http.Transport).DisableCompression = true
	accepting := func(key, coding, accepted string) answer {
		if accepted == "" {
			return s.postAs(key, sample{query: "?coding=" + coding})
		}
		return s.postAs(key, sample{query: "?coding=" + coding, header: []string{"Accept-Encoding", accepted}})
	}
	for _, coding := range []string{"gzip", "deflate", "br", "zstd"} {
		first := accepting(coding, coding, coding)
		for _, accepted := range []string{"identity", "", "compress", coding + ";q=0, *", "*;q=0.0, identity"} {
			again := accepting(coding, coding, accepted)
			if again.body != "receipt" || again.header.Get("Content-Encoding") != "" || again.header.Get("Etag") != `W/"v1"` {
				t.Errorf("%s, asked for as %q: got %q with %v", coding, accepted, again.body, again.header)
			}
		}
		for _, accepted := range []string{"*", "compress, " + strings.ToUpper(coding) + "; q=0.5"} {
			if again := accepting(coding, coding, accepted); again.body != first.body {
				t.Errorf("%s, asked for as %q: got %q", coding, accepted, again.body)
			}
		}
	}
	// A service that compresses unasked has clients that expect it.
	if first := accepting("unasked", "gzip", ""); accepting("unasked", "gzip", "").body != first.body {
		t.Error("the replay differs from the first answer to the same request")
	}
	s.expect(5, 0)
}
