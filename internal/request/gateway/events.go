package gateway

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"mime"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/google/uuid"
	"github.com/modelcontextprotocol/go-sdk/jsonrpc"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/canon"
	"github.com/semel/semel/internal/kit/pace"
	"github.com/semel/semel/internal/pg"
)

// maxResumes is how often in a row a stream is resumed in vain before it counts as broken.
const maxResumes = 3

func isStream(resp *http.Response) bool {
	kind, _, _ := mime.ParseMediaType(resp.Header.Get("Content-Type"))
	return kind == "text/event-stream"
}

// event is a server-sent event. Any of its parts may be empty.
type event struct {
	id, retry string
	message   []byte
}

func (e event) bytes() (b []byte) {
	if e.id == "" && e.retry == "" && len(e.message) == 0 {
		return []byte(":\n\n") // The server is keeping the connection alive.
	}
	if e.id != "" {
		b = fmt.Appendf(b, "id: %s\n", e.id)
	}
	if e.retry != "" {
		b = fmt.Appendf(b, "retry: %s\n", e.retry)
	}
	if len(e.message) > 0 {
		b = append(b, "event: message\n"...)
	}
	return fmt.Appendf(b, "data: %s\n\n", bytes.ReplaceAll(e.message, []byte("\n"), []byte("\ndata: ")))
}

// ownEventID stands in for the id of an event in a write's stream. With the
// upstream's id, a client could collect the answer there, unseen by the gateway.
func ownEventID(c *call) string {
	return ownPrefix + base64.RawURLEncoding.EncodeToString(c.message["id"]) + "." + c.request.ID.String() + "." + semel.NewKey()
}

// readEventID returns the ids that the client and the ledger have for the
// request of an [ownEventID].
func readEventID(eventID string) (id json.RawMessage, request pg.ID, ok bool) {
	rest, own := strings.CutPrefix(eventID, ownPrefix)
	parts := strings.Split(rest, ".")
	if !own || len(parts) < 2 {
		return nil, pg.ID{}, false
	}
	id, badID := base64.RawURLEncoding.DecodeString(parts[0])
	row, badRow := uuid.Parse(parts[1])
	return id, pg.ID(row), badID == nil && badRow == nil && json.Valid(id)
}

// answerResume tells a client that resumes a write's stream to send the call
// again, which any copy can serve. It reports false for any other request.
func (w *web) answerResume(out http.ResponseWriter, r *http.Request) bool {
	id, request, own := readEventID(r.Header.Get("Last-Event-ID"))
	if r.Method != http.MethodGet || !own {
		return false
	}
	// The answer may count as delivered, and then the repeat would be sent.
	ctx, cancel := bounded(r.Context())
	defer cancel()
	if err := endToolRequest(ctx, w.db, request, RequestLeft); err != nil {
		w.Logger.Error("semel: a stream was not resumed, because Postgres did not answer", "error", err)
		writeJSON(out, http.StatusServiceUnavailable, protocolError(id, jsonrpc.CodeInternalError, "the database is unavailable; resume the stream again"))
		return true
	}
	out.Header().Set("Content-Type", "text/event-stream")
	_, _ = out.Write(event{message: encode(streamBroke().with("id", id))}.bytes())
	return true
}

// readResponse returns the response to a request, and hands relay the events
// that come before it.
func (w *web) readResponse(ctx context.Context, resp *http.Response, header http.Header, request object, relay func(event)) (object, error) {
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
	relay   func(event)
	changed func()

	lastEvent string
	retry     time.Duration
}

func (s *stream) resumable(err error) bool { return s.lastEvent != "" && !errors.Is(err, errTooLarge) }

// read returns the response, or else why the stream ended.
func (s *stream) read(body io.Reader) (object, error) {
	var next event
	for reader := bufio.NewReader(body); ; {
		line, err := readLine(reader)
		if err != nil {
			// Some servers end the stream without the empty line after its last event.
			if last := parse(next.message); s.isAnswer(last) {
				return last, nil
			}
			return nil, err
		}
		field, value, _ := bytes.Cut(canon.TrimBOM(line), []byte(":"))
		value = bytes.TrimPrefix(value, []byte(" "))
		switch string(field) {
		case "data":
			next.message = append(append(next.message, value...), '\n')
		case "id":
			next.id = string(value)
		case "retry":
			if millis, err := strconv.ParseUint(string(value), 10, 31); err == nil {
				s.retry, next.retry = time.Duration(millis)*time.Millisecond, string(value)
			}
		}
		if len(next.message) > maxMessage {
			return nil, errTooLarge
		}
		if len(line) > 0 {
			continue
		}
		message := parse(next.message)
		if s.isAnswer(message) {
			return message, nil
		}
		if message.method() == methodListChanged {
			s.changed()
		}
		next.message = bytes.TrimSpace(next.message)
		s.relay(next)
		next, s.lastEvent = event{}, cmp.Or(next.id, s.lastEvent)
	}
}

func (s *stream) isAnswer(message object) bool {
	return message.isResponse() && idOf(message["id"]) == s.id
}
