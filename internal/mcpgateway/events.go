package mcpgateway

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"mime"
	"net/http"
	"strconv"
	"time"

	"github.com/semel/semel/internal/canon"
	"github.com/semel/semel/internal/pace"
)

// maxResumes is how often in a row a stream is resumed in vain before it counts as broken.
const maxResumes = 3

func isStream(resp *http.Response) bool {
	kind, _, _ := mime.ParseMediaType(resp.Header.Get("Content-Type"))
	return kind == "text/event-stream"
}

// event frames a message for the client. It has no id, so that a client whose
// stream breaks sends the call again, and does not collect the answer from the
// upstream unseen.
func event(message []byte) []byte {
	return fmt.Appendf(nil, "event: message\ndata: %s\n\n", bytes.ReplaceAll(message, []byte("\n"), []byte("\ndata: ")))
}

// readResponse returns the response to a request, and hands relay the messages
// that come before it.
func (w *web) readResponse(ctx context.Context, resp *http.Response, header http.Header, request object, relay func([]byte)) (object, error) {
	if !isStream(resp) {
		body, err := readAll(resp.Body)
		if err != nil {
			return nil, brokeOff(ctx, err)
		}
		reply := parse(canon.TrimBOM(body))
		if !reply.isResponse() {
			return nil, fmt.Errorf("the server answered HTTP %d with no JSON-RPC response", resp.StatusCode)
		}
		return reply, nil
	}

	s := &stream{id: idOf(request["id"]), relay: relay, changed: w.catalog.forget, retry: 250 * time.Millisecond}
	reply, err := s.read(resp.Body)
	// Before revision 2026-07-28, a server may close a stream and expect to be asked for the rest.
	for vain := 0; err != nil && s.resumable(err) && vain < maxResumes && pace.Sleep(ctx, s.retry); vain++ {
		resume := header.Clone()
		resume.Set("Last-Event-ID", s.lastEvent)
		rest, failed := w.reading.RoundTrip(w.newRequest(ctx, http.MethodGet, resume, nil))
		if failed != nil {
			continue
		}
		if rest.StatusCode == http.StatusOK && isStream(rest) {
			reply, err = s.read(rest.Body)
		}
		_ = rest.Body.Close()
		if s.lastEvent != resume.Get("Last-Event-ID") {
			vain = -1
		}
	}
	if err != nil {
		return nil, brokeOff(ctx, err)
	}
	return reply, nil
}

func brokeOff(ctx context.Context, err error) error {
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return fmt.Errorf("the server's answer broke off: %w", err)
}

// stream is the server-sent events that answer one request.
type stream struct {
	id      string
	relay   func([]byte)
	changed func()

	lastEvent string
	retry     time.Duration
}

func (s *stream) resumable(err error) bool { return s.lastEvent != "" && !errors.Is(err, errTooLarge) }

// read returns the response, or else why the stream ended.
func (s *stream) read(body io.Reader) (object, error) {
	var data []byte
	eventID := s.lastEvent
	for reader := bufio.NewReader(body); ; {
		line, err := readLine(reader)
		if err != nil {
			// Some servers end the stream without the empty line after its last event.
			if last := parse(data); s.isAnswer(last) {
				return last, nil
			}
			return nil, err
		}
		field, value, _ := bytes.Cut(canon.TrimBOM(line), []byte(":"))
		value = bytes.TrimPrefix(value, []byte(" "))
		switch string(field) {
		case "data":
			data = append(append(data, value...), '\n')
		case "id":
			eventID = string(value)
		case "retry":
			if millis, err := strconv.ParseUint(string(value), 10, 31); err == nil {
				s.retry = time.Duration(millis) * time.Millisecond
			}
		}
		if len(data) > maxMessage {
			return nil, errTooLarge
		}
		if len(line) > 0 {
			continue
		}
		message := parse(data)
		if s.isAnswer(message) {
			return message, nil
		}
		if message.method() == methodListChanged {
			s.changed()
		}
		if message != nil {
			s.relay(bytes.TrimSpace(data))
		}
		data, s.lastEvent = nil, eventID
	}
}

func (s *stream) isAnswer(message object) bool {
	return message.isResponse() && idOf(message["id"]) == s.id
}
