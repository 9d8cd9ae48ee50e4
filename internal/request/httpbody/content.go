package httpbody

import (
	"bytes"
	"cmp"
	"errors"
	"io"
	"maps"
	"mime"
	"mime/multipart"
	"net/http"
	"net/url"
	"slices"
	"strings"

	"github.com/semel/semel/internal/canon"
	"github.com/semel/semel/internal/kit/digest"
)

// maxDepth bounds multipart bodies within multipart bodies.
const maxDepth = 3

// Plain returns a body without its content codings and without a byte order mark. One that
// cannot be decoded is returned as it is, and so is one that does not fit the limit.
func Plain(header http.Header, body []byte, limit int64) (plain []byte, fits bool) {
	if codings := Codings(header); len(codings) > 0 {
		var decoded bytes.Buffer
		if err := Decode(&decoded, body, codings, limit); err != nil {
			return body, !errors.Is(err, ErrTooLarge)
		}
		body = decoded.Bytes()
	}
	// In a file of any other kind the mark is content.
	if unmarked, marked := bytes.CutPrefix(body, []byte("\ufeff")); marked && isJSON(unmarked) {
		return unmarked, true
	}
	return body, true
}

func isJSON(body []byte) bool {
	_, err := canon.JSON(body)
	return err == nil
}

// Content returns bytes that are equal for two plain bodies with the same
// content. For a multipart body they are a digest, and kind is its media type.
// A body that is not what its type says counts as it is.
func Content(contentType string, body []byte) (kind string, content []byte) {
	return contentAt(0, contentType, body)
}

func contentAt(depth int, contentType string, body []byte) (kind string, content []byte) {
	mediaType, parameters, _ := mime.ParseMediaType(contentType) // Empty if it is malformed.
	switch {
	case mediaType == "application/x-www-form-urlencoded" && isForm(body):
		return "", []byte(Query(string(body)))
	case strings.HasPrefix(mediaType, "multipart/") && depth < maxDepth:
		parts, err := readParts(depth, body, parameters["boundary"])
		if err != nil || len(parts) == 0 {
			break
		}
		if mediaType == "multipart/form-data" {
			slices.SortStableFunc(parts, func(a, b part) int { return cmp.Compare(a.name, b.name) })
		}
		for _, p := range parts {
			content = append(content, p.digest...)
		}
		return mediaType, content
	}
	return "", body
}

// isForm reports whether a body is plainly a URL-encoded form. curl -d sends
// JSON, XML and text with that type too.
func isForm(body []byte) bool {
	for field := range bytes.SplitSeq(body, []byte("&")) {
		if bytes.IndexByte(field, '=') < 1 {
			return false
		}
	}
	return !bytes.ContainsFunc(body, func(r rune) bool { return r <= ' ' || strings.ContainsRune(`"<>{}`, r) })
}

// Query returns a query or a form sorted by name, and escaped in one way. The
// values of one name keep their order.
func Query(query string) string {
	values, err := url.ParseQuery(query)
	if err != nil {
		return query
	}
	return values.Encode()
}

// Type returns a Content-Type in one spelling, and without its boundary.
func Type(contentType string) string {
	mediaType, parameters, err := mime.ParseMediaType(contentType)
	if err != nil {
		return contentType
	}
	delete(parameters, "boundary")
	if charset, ok := parameters["charset"]; ok {
		parameters["charset"] = strings.ToLower(charset)
	}
	return mime.FormatMediaType(mediaType, parameters)
}

type part struct{ name, digest string }

func readParts(depth int, body []byte, boundary string) ([]part, error) {
	var parts []part
	reader := multipart.NewReader(bytes.NewReader(body), boundary)
	for {
		p, err := reader.NextPart()
		// A body that is cut short gives a wrapped io.EOF.
		if errors.Is(err, io.EOF) && errors.Unwrap(err) == nil {
			return parts, nil
		}
		if err != nil {
			return nil, err
		}
		data, err := io.ReadAll(p)
		if err != nil {
			return nil, err
		}
		parts = append(parts, part{p.FormName(), partDigest(depth, p, data)})
	}
}

func partDigest(depth int, p *multipart.Part, data []byte) string {
	// An uploaded file counts by its bytes, and any other part by its content.
	kind, content := "", data
	if contentType := p.Header.Get("Content-Type"); p.FileName() == "" {
		kind, content = contentAt(depth+1, contentType, data)
		if strings.Contains(contentType, "json") {
			if canonical, err := canon.JSON(content); err == nil {
				content = canonical
			}
		}
	}
	fields := []string{kind, string(content)}
	for _, name := range slices.Sorted(maps.Keys(p.Header)) {
		value := strings.Join(p.Header[name], ", ")
		switch name {
		case "Content-Length":
			continue
		case "Content-Type", "Content-Disposition":
			value = Type(value)
		}
		if isDefault := name == "Content-Type" && (value == "text/plain" || value == "text/plain; charset=utf-8"); !isDefault {
			fields = append(fields, name, value)
		}
	}
	return digest.Hex("semel/part/v1", fields...)
}
