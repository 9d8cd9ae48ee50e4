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
	"github.com/semel/semel/internal/request"
)

// maxResumes is how often in a row a stream is resumed in vain before it counts as broken.
const maxResumes = 3

func isStream(resp *http.Response) bool {
	kind, _, _ := mime.ParseMediaType(resp.Header.Get("Content-Type"))
	return kind == "text/event-stream" && resp.StatusCode/100 == 2
}

func messageEvent(message object) []byte {
	return fmt.Appendf(nil, "event: message\ndata: %s\n\n", encode(message))
}

// ownEventID stands in for the id of an event in a write's stream. With the
// upstream's id, a client could collect the answer there, unseen by the gateway.
func ownEventID(c *call) string {
	return ownPrefix + base64.RawURLEncoding.EncodeToString(c.message["id"]) + "." + c.id.String() + "." + semel.NewKey()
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
	if err := endRequest(ctx, w.journal.DB, request, left); err != nil {
		w.Logger.Error("semel: a stream was not resumed, because Postgres did not answer", "error", err)
		writeJSON(out, http.StatusServiceUnavailable, protocolError(id, jsonrpc.CodeInternalError, "the database is unavailable; resume the stream again"))
		return true
	}
	out.Header().Set("Content-Type", "text/event-stream")
	_, _ = out.Write(messageEvent(streamBroke().with("id", id)))
	return true
}

// readReply returns the reply to the request with the id, and hands relay the
// events that come before it.
func (l *httpLink) readReply(ctx context.Context, resp *http.Response, header http.Header, id json.RawMessage, relay func([]byte)) (reply, error) {
	got := reply{status: resp.StatusCode, header: resp.Header, room: l.web.newRoom()}
	if !isStream(resp) {
		body, err := io.ReadAll(io.LimitReader(metered{ctx, resp.Body, got.room}, maxMessage+1))
		if len(body) > maxMessage {
			err = errTooLarge
		}
		switch message, succeeded := parse(canon.TrimBOM(body)), got.status/100 == 2; {
		case err != nil && (succeeded || request.OutcomeOfStatus(got.status) != request.NotRun):
			return got, brokeOff(ctx, err)
		case err != nil: // The status says enough.
		case message.isResponse() && (succeeded || idOf(message["id"]) == idOf(id)):
			got.object, got.raw = message, body
		default:
			got.raw = body
		}
		return got, nil
	}

	s := &stream{link: l, id: idOf(id), relay: relay, answer: &got, retry: 250 * time.Millisecond}
	err := s.read(ctx, resp.Body)
	// Before revision 2026-07-28, a server may close a stream and expect to be asked for the rest.
	for vain := 0; err != nil && s.resumable(err) && vain < maxResumes && pace.Sleep(ctx, s.retry); vain++ {
		resume := header.Clone()
		resume.Set("Last-Event-ID", s.lastEvent)
		rest, failed := l.web.reading.RoundTrip(l.web.newRequest(ctx, http.MethodGet, resume, nil))
		if failed != nil {
			continue
		}
		if isStream(rest) {
			err = s.read(ctx, rest.Body)
		}
		_ = rest.Body.Close()
		if s.lastEvent != resume.Get("Last-Event-ID") {
			vain = -1
		}
	}
	if err != nil {
		return got, brokeOff(ctx, err)
	}
	return got, nil
}

func brokeOff(ctx context.Context, err error) error {
	return cmp.Or(ctx.Err(), fmt.Errorf("the server's answer broke off: %w", err))
}

// stream is the server-sent events that answer one request.
type stream struct {
	link   *httpLink
	id     string
	relay  func(event []byte)
	answer *reply

	lastEvent string
	retry     time.Duration
}

// event is a server-sent event. raw is its lines as they were sent, but for its id.
type event struct {
	raw, data []byte
	name, id  string
}

func (s *stream) resumable(err error) bool { return s.lastEvent != "" && !errors.Is(err, errTooLarge) }

// read sets the answer, or else returns why the stream ended.
func (s *stream) read(ctx context.Context, body io.Reader) error {
	var next event
	for reader := bufio.NewReader(metered{ctx, body, s.answer.room}); ; {
		line, err := readLine(reader)
		if err != nil {
			// Some servers end the stream without the empty line after its last event.
			if next.raw = append(bytes.TrimRight(next.raw, "\r\n"), "\n\n"...); s.takeAnswer(next) {
				return nil
			}
			return err
		}
		// A comment that keeps the connection alive need not be followed by an empty line.
		whole := len(bytes.TrimRight(line, "\r\n")) == 0 || line[0] == ':' && next.raw == nil
		s.add(&next, line)
		switch {
		case len(next.raw) > maxMessage:
			return errTooLarge
		case !whole:
			continue
		case s.takeAnswer(next):
			return nil
		case bytes.Contains(next.data, []byte(listChanged)):
			s.link.web.catalog.forget()
		}
		s.relay(next.raw)
		s.answer.room.release()
		next, s.lastEvent = event{}, cmp.Or(next.id, s.lastEvent)
	}
}

func (s *stream) add(e *event, line []byte) {
	field, value, _ := bytes.Cut(bytes.TrimRight(canon.TrimBOM(line), "\r\n"), []byte(":"))
	value = bytes.TrimPrefix(value, []byte(" "))
	switch string(field) {
	case "data":
		e.data = append(append(e.data, value...), '\n')
	case "event":
		e.name = string(value)
	case "id":
		if e.id = string(value); e.id != "" {
			line = []byte("id: " + ownEventID(s.link.call) + "\n")
		}
	case "retry":
		if millis, err := strconv.ParseUint(string(value), 10, 31); err == nil {
			s.retry = time.Duration(millis) * time.Millisecond
		}
	}
	e.raw = append(e.raw, line...)
}

// takeAnswer passes over an event of another name, as clients do.
func (s *stream) takeAnswer(e event) bool {
	message := parse(e.data)
	if cmp.Or(e.name, "message") != "message" || !message.isResponse() || idOf(message["id"]) != s.id {
		return false
	}
	s.answer.object, s.answer.raw = message, e.raw
	return true
}
