package httpmemo

import (
	"bufio"
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"mime"
	"net/http"
	"slices"
	"strings"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/canon"
)

// maxBody bounds a response in memory. Compressed, it must also fit in a memo.
const maxBody = 64 << 20

var (
	errTooLarge = semel.Permanent(fmt.Errorf("the response is over the limit of %d bytes", maxBody))
	errCutShort = fmt.Errorf("the response ended before it was whole: %w", io.ErrUnexpectedEOF)
	errGarbled  = errors.New("the response is not in the format that it began in or is labelled with")
)

// reportedError is an error inside a 2xx response. Its text leaves the part out,
// since it is logged and a provider may quote the prompt.
type reportedError struct {
	part Part
	// wire is the part as it came, if its reader will see an error in it.
	wire []byte
}

func (e *reportedError) Error() string {
	return fmt.Sprintf("the response reports an error, which stands for status %d", statusOf(e.part))
}

// bodyReader reads a 2xx response to its end, and splits it into parts. Gateways
// mislabel bodies, so the content decides how, and the label only what is expected.
type bodyReader struct {
	progress
	in *bufio.Reader
	// show is given the bytes that need not wait until the response is stored.
	show func([]byte)
	// structured is set if the label promises JSON or events.
	structured bool

	body []byte
	// shown is how much of body show has had, and partStart where the current part began.
	shown, partStart int
	atEnd            bool
}

func mediaType(header http.Header) string {
	kind, _, _ := mime.ParseMediaType(header.Get("Content-Type"))
	return kind
}

// readBody returns the body of a 2xx response, if it is a whole answer.
func readBody(req *http.Request, resp *http.Response, judge func(Part) Verdict, show func([]byte)) ([]byte, error) {
	if req.Method == http.MethodHead || resp.StatusCode == http.StatusNoContent {
		return nil, nil
	}
	label := mediaType(resp.Header)
	// A gateway's page of apology is no answer to a request for JSON.
	wrongPage := label == "text/html" && req.Header.Get("Accept") == "application/json"
	r := bodyReader{
		progress: progress{judge: judge}, show: show,
		in:         bufio.NewReader(io.LimitReader(resp.Body, maxBody+1)),
		structured: wrongPage || strings.HasSuffix(label, "json") || label == "text/event-stream",
	}
	err := r.read(label)
	if err == nil && (r.unfinished || r.structured && !r.began) {
		err = errCutShort
	}
	return r.body, err
}

func (r *bodyReader) read(label string) error {
	head, err := r.in.Peek(preludeSize)
	if err != nil && !errors.Is(err, io.EOF) {
		return err
	}
	if _, isFrame := frameSize(head); isFrame {
		return r.readFrames()
	}
	if strings.HasPrefix(label, "audio/") && !bytes.HasPrefix(head, []byte(`{"`)) {
		return r.readAudio()
	}
	var first []byte
	for len(first) == 0 && !r.atEnd {
		if first, err = r.line(); err != nil {
			return err
		}
	}
	field, _, isField := bytes.Cut(first, []byte(":"))
	if isField && slices.Contains([]string{"", "data", "event", "id", "retry"}, string(field)) {
		return r.readEvents(first)
	}
	return r.readLines(first)
}

// keep takes the result of a read.
func (r *bodyReader) keep(data []byte, err error) error {
	r.body = append(r.body, data...)
	r.atEnd = errors.Is(err, io.EOF)
	switch {
	case len(r.body) > maxBody:
		return errTooLarge
	case r.atEnd:
		return nil
	}
	return err
}

// line returns the next line, without the space around it.
func (r *bodyReader) line() ([]byte, error) {
	line, err := r.in.ReadBytes('\n')
	return bytes.TrimSpace(canon.TrimBOM(line)), r.keep(line, err)
}

// take judges the part that has just been read, and shows it if it may.
func (r *bodyReader) take(part Part, framing framing) error {
	wire := r.body[r.partStart:]
	r.partStart = len(r.body)
	verdict, err := r.note(part, framing)
	switch {
	case err != nil:
		return err
	case verdict == Failed && isError(part.Event, decode(part.Data)):
		return &reportedError{part: part, wire: wire}
	case verdict == Failed:
		return &reportedError{part: part}
	case verdict == More && !r.held && !r.atEnd:
		r.showUpTo(len(r.body))
	}
	return nil
}

func (r *bodyReader) showUpTo(end int) {
	if end > r.shown {
		r.show(r.body[r.shown:end])
		r.shown = end
	}
}

// readAudio keeps back the last byte, so that no caller has all of it before it is stored.
func (r *bodyReader) readAudio() error {
	for chunk := make([]byte, 32<<10); !r.atEnd; {
		n, err := r.in.Read(chunk)
		if err = r.keep(chunk[:n], err); err != nil {
			return err
		}
		r.showUpTo(len(r.body) - 1)
	}
	return nil
}

func (r *bodyReader) readFrames() error {
	for !r.complete {
		prelude, err := r.in.Peek(preludeSize)
		if len(prelude) == 0 || err != nil && !errors.Is(err, io.EOF) {
			return r.keep(nil, err)
		}
		size, isFrame := frameSize(prelude)
		if !isFrame {
			return errGarbled
		}
		frame, err := io.ReadAll(io.LimitReader(r.in, size))
		switch err = r.keep(frame, err); {
		case err != nil:
			return err
		case int64(len(frame)) < size:
			return errCutShort
		case !hasChecksum(frame):
			return errGarbled
		}
		if err := r.take(framePart(frame), asEvent); err != nil {
			return err
		}
	}
	return nil
}

func (r *bodyReader) readEvents(line []byte) (err error) {
	var event Part
	for {
		switch field, value, _ := bytes.Cut(line, []byte(":")); string(field) {
		case "event":
			event.Event = string(bytes.TrimSpace(value))
		case "data":
			event.Data = append(append(event.Data, bytes.TrimPrefix(value, []byte(" "))...), '\n')
		}
		if len(line) == 0 || r.atEnd {
			if err := r.takeEvent(event); err != nil || r.complete || r.atEnd {
				return err
			}
			event = Part{}
		}
		if line, err = r.line(); err != nil {
			return err
		}
	}
}

func (r *bodyReader) takeEvent(event Part) error {
	event.Data = bytes.TrimSpace(event.Data)
	readable := json.Valid(event.Data) || string(event.Data) == "[DONE]"
	switch {
	case event.Event == "ping", event.Event == "" && len(event.Data) == 0:
		return nil
	case !readable && r.atEnd && (r.structured || r.allJSON):
		return errCutShort
	case !readable && event.Event == "" && r.allJSON:
		return errGarbled
	}
	return r.take(event, asEvent)
}

// readLines reads JSON values for as long as each has a line to itself.
func (r *bodyReader) readLines(line []byte) (err error) {
	for {
		switch {
		case len(line) == 0:
		case json.Valid(line):
			err = r.takeValue(line)
		default:
			return r.readRest()
		}
		if err != nil || r.complete || r.atEnd {
			return err
		}
		if line, err = r.line(); err != nil {
			return err
		}
	}
}

// readRest reads JSON that is spread over lines, or a body of any other kind.
func (r *bodyReader) readRest() error {
	if err := r.keep(io.ReadAll(r.in)); err != nil {
		return err
	}
	r.atEnd = true
	rest := bytes.TrimSpace(canon.TrimBOM(r.body[r.partStart:]))
	opensAsJSON := bytes.HasPrefix(rest, []byte("{")) || bytes.HasPrefix(rest, []byte("["))
	for values := json.NewDecoder(bytes.NewReader(rest)); ; {
		var value json.RawMessage
		switch err := values.Decode(&value); {
		case errors.Is(err, io.EOF):
			return nil
		case errors.Is(err, io.ErrUnexpectedEOF) && opensAsJSON:
			return errCutShort
		case err != nil && (r.structured || r.recognised):
			return errGarbled
		case err != nil:
			return nil //nolint:nilerr // It is text or a file, for which a normal end is enough.
		}
		if err := r.takeValue(value); err != nil {
			return err
		}
	}
}

func (r *bodyReader) takeValue(value []byte) error {
	var items []json.RawMessage
	switch {
	case r.began:
		return r.take(Part{Data: value}, asItem)
	case value[0] != '[' || json.Unmarshal(value, &items) != nil || len(items) == 0:
		return r.take(Part{Data: value}, asDocument)
	}
	// Gemini streams an array, unless it is asked for events. All of it is here already.
	r.held = true
	for _, item := range items {
		if err := r.take(Part{Data: item}, asItem); err != nil {
			return err
		}
	}
	return nil
}
