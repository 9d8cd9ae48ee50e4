package httpmemo

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"mime"
	"net/http"
	"strings"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/canon"
)

// maxBody bounds a response in memory. Compressed, it must also fit in a memo.
const maxBody = 64 << 20

var (
	errTooLarge = semel.Permanent(fmt.Errorf("the response is over the limit of %d bytes", maxBody))
	errCutShort = fmt.Errorf("the response ended before it was whole: %w", io.ErrUnexpectedEOF)
	// errReported is for a stream that tells its reader of the error by itself.
	errReported = errors.New("the stream reports an error")
)

func mediaType(resp *http.Response) string {
	kind, _, _ := mime.ParseMediaType(resp.Header.Get("Content-Type"))
	return kind
}

func isJSON(resp *http.Response) bool {
	kind := mediaType(resp)
	return kind == "application/json" || strings.HasSuffix(kind, "+json")
}

func (x *exchange) readDocument(body io.Reader) (err error) {
	x.body, err = io.ReadAll(io.LimitReader(body, maxBody+1))
	switch {
	case err != nil:
		return err
	case len(x.body) > maxBody:
		return errTooLarge
	case x.live.StatusCode != http.StatusNoContent && !json.Valid(canon.TrimBOM(x.body)):
		return errCutShort
	}
	return nil
}

// readStream hands the caller the response, and then its body as it comes.
func (x *exchange) readStream(resp *http.Response, abort func()) error {
	reader, writer := io.Pipe()
	early := *resp
	early.Header = resp.Header.Clone()
	early.Body = readCloser{reader, func() error {
		abort()
		_ = reader.Close()
		<-x.ended // The handler must not return while its memo is under way.
		return nil
	}}
	x.pipe = writer
	x.first <- reply{resp: &early}

	// A caller that stops reading and never closes must not hold the memo open.
	defer context.AfterFunc(x.req.Context(), func() { writer.CloseWithError(x.req.Context().Err()) })()
	body := io.LimitReader(resp.Body, maxBody+1)
	if mediaType(resp) == "text/event-stream" {
		return x.readEvents(bufio.NewReader(body))
	}
	for chunk := make([]byte, 32<<10); ; {
		n, err := body.Read(chunk)
		x.body = append(x.body, chunk[:n]...)
		switch {
		case len(x.body) > maxBody:
			return errTooLarge
		case errors.Is(err, io.EOF):
			return nil
		case err != nil:
			return err
		}
		// With a known length, a caller need not wait for the end to know that it has all.
		if int64(len(x.body)) == resp.ContentLength {
			continue
		}
		if err := x.pass(); err != nil {
			return err
		}
	}
}

// readEvents keeps back the events that tell a reader that the answer is
// complete. An SDK stops there, and its caller acts on the answer.
func (x *exchange) readEvents(lines *bufio.Reader) error {
	var progress progress
	for start := 0; ; {
		line, err := lines.ReadBytes('\n')
		x.body = append(x.body, line...)
		atEnd := errors.Is(err, io.EOF)
		switch {
		case len(x.body) > maxBody:
			return errTooLarge
		case err != nil && !atEnd:
			return err
		case !atEnd && len(bytes.TrimRight(line, "\r\n")) > 0:
			continue
		}
		event := x.body[start:]
		start = len(x.body)
		progress.note(event)
		unfinished := atEnd && len(bytes.TrimSpace(event)) > 0
		switch {
		case progress.failed:
			return errReported
		case progress.closed:
			return nil
		case atEnd && (unfinished || !progress.mayEnd()):
			return errCutShort
		case atEnd:
			return nil
		case progress.finishing:
			continue
		}
		if err := x.pass(); err != nil {
			return err
		}
	}
}

// pass gives the caller what it has not had yet.
func (x *exchange) pass() error {
	if x.passed == len(x.body) {
		return nil
	}
	n, err := x.pipe.Write(x.body[x.passed:])
	x.passed += n
	return err
}

// finishStream gives the caller the end of a stream that is stored, or the reason why it is not.
func (x *exchange) finishStream(err error) {
	defer context.AfterFunc(x.req.Context(), func() { x.pipe.CloseWithError(x.req.Context().Err()) })()
	if err == nil || errors.Is(err, errReported) {
		_ = x.pass() // The caller may have closed the body.
	}
	x.pipe.CloseWithError(err)
}
