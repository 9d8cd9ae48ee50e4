package httpmemo

import (
	"bytes"
	"compress/gzip"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"strings"
	"unicode/utf8"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/request"
	"github.com/semel/semel/internal/schema"
)

// readableUpTo is the largest body that is stored as text, for operators to read.
const readableUpTo = 64 << 10

// record is a response as its memo keeps it. This is a stored format.
type record struct {
	Status int         `json:"status"`
	Header http.Header `json:"header"`
	Body   string      `json:"body,omitempty"`
	Gzip   []byte      `json:"body_gzip,omitempty"`
}

func newRecord(resp *http.Response, body []byte) record {
	r := record{Status: resp.StatusCode, Header: http.Header{}}
	for name, values := range resp.Header {
		for _, value := range values {
			if !isCredentialHeader(name) {
				r.Header.Add(name, strings.ToValidUTF8(value, "\ufffd"))
			}
		}
	}
	request.DropHopByHop(r.Header)
	if len(body) <= readableUpTo && utf8.Valid(body) {
		r.Body = string(body)
		return r
	}
	var packed bytes.Buffer
	level := gzip.BestSpeed
	if len(body) > schema.MaxValue/2 { // It may fit only if it is packed well.
		level = gzip.DefaultCompression
	}
	packer, _ := gzip.NewWriterLevel(&packed, level) // Both levels exist.
	_, _ = packer.Write(body)                        // A buffer takes every write.
	_ = packer.Close()
	r.Gzip = packed.Bytes()
	return r
}

func (r *record) encode() ([]byte, error) {
	data, err := json.Marshal(r)
	if len(data) > schema.MaxValue {
		return nil, fmt.Errorf("it is %d bytes, and the limit is %d", len(data), schema.MaxValue)
	}
	return data, err
}

func (r record) sameBody(other record) bool {
	return r.Body == other.Body && bytes.Equal(r.Gzip, other.Gzip)
}

func (r record) response(req *http.Request) (*http.Response, error) {
	body := []byte(r.Body)
	if r.Gzip != nil {
		unpacker, err := gzip.NewReader(bytes.NewReader(r.Gzip))
		if err == nil {
			body, err = io.ReadAll(unpacker)
		}
		if err != nil {
			return nil, semel.Permanent(fmt.Errorf("semel: the stored response does not decode: %w", err))
		}
	}
	return newResponse(req, r.Status, r.Header, body), nil
}

func newResponse(req *http.Request, status int, header http.Header, body []byte) *http.Response {
	return &http.Response{
		Status: fmt.Sprintf("%d %s", status, http.StatusText(status)), StatusCode: status, Header: header,
		Proto: "HTTP/1.1", ProtoMajor: 1, ProtoMinor: 1,
		Body: io.NopCloser(bytes.NewReader(body)), ContentLength: int64(len(body)), Request: req,
	}
}
