// Package httpbody sees through the ways in which HTTP encodes the same content.
package httpbody

import (
	"bufio"
	"bytes"
	"compress/flate"
	"compress/gzip"
	"compress/zlib"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strconv"
	"strings"

	"github.com/andybalholm/brotli"
	"github.com/klauspost/compress/zstd"
)

const (
	// maxCodings bounds the decoders that one message can call for.
	maxCodings = 3
	// zstdWindow is the most that HTTP allows (RFC 9659).
	zstdWindow = 8 << 20
)

// ErrTooLarge says that a body inflates beyond the limit.
var ErrTooLarge = errors.New("the body inflates beyond the limit")

// Codings lists a message's content codings, in the order in which they were applied.
func Codings(header http.Header) []string {
	var codings []string
	for _, item := range list(header, "Content-Encoding") {
		if item != "identity" {
			codings = append(codings, strings.TrimPrefix(item, "x-"))
		}
	}
	return codings
}

func list(header http.Header, name string) []string {
	var items []string
	for item := range strings.SplitSeq(strings.Join(header.Values(name), ","), ",") {
		if item = strings.TrimSpace(item); item != "" {
			items = append(items, strings.ToLower(item))
		}
	}
	return items
}

// Accepts reports whether a request has asked for all of the codings. One with
// no Accept-Encoding has not: such clients seldom decode anything.
func Accepts(request http.Header, codings []string) bool {
	asked := map[string]bool{}
	for _, item := range list(request, "Accept-Encoding") {
		coding, weight, _ := strings.Cut(item, ";")
		q, err := strconv.ParseFloat(strings.TrimPrefix(strings.TrimSpace(weight), "q="), 64)
		asked[strings.TrimPrefix(strings.TrimSpace(coding), "x-")] = err != nil || q > 0
	}
	for _, coding := range codings {
		accepted, named := asked[coding]
		if !named {
			accepted = asked["*"]
		}
		if !accepted {
			return false
		}
	}
	return true
}

// A stored response that is compressed has one of these marks. They are a stored format.
const (
	// negotiated says that its request had asked for the codings.
	negotiated = "negotiated"
	// alwaysEncoded says that it had not, so its clients expect them unasked.
	alwaysEncoded = "always-encoded"
)

// Mark notes in marks whether a request had asked for its response's codings. A
// mark is a name with no values, so it is never sent as a header.
func Mark(marks map[string][]string, request, response http.Header) {
	switch codings := Codings(response); {
	case len(codings) == 0:
	case Accepts(request, codings):
		marks[negotiated] = nil
	default:
		marks[alwaysEncoded] = nil
	}
}

// MustDecode reports whether a stored response has codings that its own request
// had asked for, and this one has not. With no mark, only Vary tells the former.
func MustDecode(marks map[string][]string, request, response http.Header) bool {
	_, always := marks[alwaysEncoded]
	_, asked := marks[negotiated]
	asked = asked || !always && slices.Contains(list(response, "Vary"), "accept-encoding")
	return asked && !Accepts(request, Codings(response))
}

// DecoderSize is the most memory that [Decode] takes for the codings, whatever the body's size.
func DecoderSize(codings []string) (size int) {
	for _, coding := range codings[:min(len(codings), maxCodings)] {
		switch coding {
		case "br", "zstd":
			size += 18 << 20 // Brotli's largest window, or twice zstd's, and their tables.
		default:
			size += 128 << 10
		}
	}
	return size
}

// Decode writes body to w without its codings. No layer may exceed limit bytes.
func Decode(w io.Writer, body []byte, codings []string, limit int64) error {
	if len(codings) > maxCodings {
		return fmt.Errorf("the body has %d content codings", len(codings))
	}
	var layers []*io.LimitedReader
	var r io.Reader = bytes.NewReader(body)
	for _, coding := range slices.Backward(codings) {
		decoder, err := newDecoder(r, coding)
		if err != nil {
			return err
		}
		defer decoder.Close()
		layer := &io.LimitedReader{R: decoder, N: limit + 1}
		layers, r = append(layers, layer), layer
	}
	_, err := io.Copy(w, r)
	if slices.ContainsFunc(layers, func(layer *io.LimitedReader) bool { return layer.N == 0 }) {
		return ErrTooLarge
	}
	return err
}

func newDecoder(r io.Reader, coding string) (io.ReadCloser, error) {
	switch coding {
	case "gzip":
		return gzip.NewReader(r)
	case "deflate":
		// The standard asks for a zlib wrapper, which some senders leave out.
		// Stored fingerprints are of the content of either kind.
		buffered := bufio.NewReader(r)
		if start, _ := buffered.Peek(2); isZlibHeader(start) {
			return zlib.NewReader(buffered)
		}
		return flate.NewReader(buffered), nil
	case "br":
		return io.NopCloser(brotli.NewReader(r)), nil
	case "zstd":
		decoder, err := zstd.NewReader(r, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(zstdWindow))
		if err != nil {
			return nil, err
		}
		return decoder.IOReadCloser(), nil
	}
	return nil, fmt.Errorf("unknown content coding %q", coding)
}

func isZlibHeader(b []byte) bool {
	return len(b) == 2 && b[0]&0x0f == 8 && (int(b[0])<<8|int(b[1]))%31 == 0
}

// DropCodings makes a response's header describe its decoded body.
func DropCodings(header http.Header) {
	for _, name := range [...]string{"Content-Encoding", "Content-Length", "Content-Md5", "Content-Digest", "Repr-Digest", "Digest"} {
		header.Del(name)
	}
	if tag := header.Get("Etag"); strings.HasPrefix(tag, `"`) {
		header.Set("Etag", "W/"+tag)
	}
}
