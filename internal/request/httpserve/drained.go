package httpserve

import (
	"bytes"
	"errors"
	"io"
	"net/http"
	"reflect"
)

// bodyState is what can be told of a body before it is read.
type bodyState int

const (
	// replaced is a reader of outer middleware, whose length need not be the declared one.
	replaced bodyState = iota
	// open and ended are the server's own reader.
	open
	ended
)

// stateOf looks at a field of net/http, since a chunked body that has been read
// to its end behaves in every way like an empty one.
func stateOf(body io.Reader) bodyState {
	v := reflect.Indirect(reflect.ValueOf(body))
	if v.Kind() != reflect.Struct || v.Type().PkgPath() != "net/http" {
		return replaced
	}
	switch sawEOF := v.FieldByName("sawEOF"); {
	case !sawEOF.IsValid():
		return replaced
	case sawEOF.IsZero():
		return open
	}
	return ended
}

// wasDrained reports whether outer middleware has kept all or a part of the body, of which rest was left.
func wasDrained(r *http.Request, before bodyState, rest []byte) bool {
	blank := len(bytes.TrimSpace(rest)) == 0 // A JSON decoder leaves the last newline.
	switch {
	case r.ContentLength >= 0:
		return int64(len(rest)) < r.ContentLength && (blank || before != replaced)
	case before == replaced:
		return blank && r.Header.Get("Content-Type") != ""
	}
	return before == ended || blank && len(rest) > 0
}

// wasClosed reports whether outer middleware has closed the body. HTTP/2's error for that is not exported.
func wasClosed(err error) bool {
	return errors.Is(err, http.ErrBodyReadAfterClose) || err.Error() == "body closed by handler"
}

// formHasTheBody reports whether a parsed form stands for the body. ParseForm also
// makes an empty one of a body that is no form, or that had been drained.
func formHasTheBody(r *http.Request) bool {
	if r.MultipartForm != nil {
		return r.ParseMultipartForm(0) == nil // It fails if MultipartReader has taken the parts.
	}
	return len(r.PostForm) > 0
}
