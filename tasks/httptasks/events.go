package httptasks

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"time"

	"github.com/semel/semel/internal/request"
	"github.com/semel/semel/tasks"
)

// streamLife has a reader reconnect now and then, and so show again who it is.
const streamLife = time.Hour

// shownProgress is the data of a progress event or, with no value, of a reset.
type shownProgress struct {
	Stream string          `json:"stream"`
	Index  int             `json:"index"`
	Value  json.RawMessage `json:"value,omitempty"`
}

// becomeReader takes one of the readers' places, and returns a context that ends after
// the limit or when the handler closes.
func (c *call) becomeReader(limit time.Duration) (ctx context.Context, leave func(), admitted bool) {
	if !c.readers.TryAcquire(1) {
		return nil, nil, false
	}
	c.x.Send(0) // Its place bounds it now, so idle readers leave the memory to other requests.
	ctx, cancel := context.WithTimeout(c.ctx, limit)
	stop := context.AfterFunc(c.open, cancel)
	return ctx, func() { stop(); cancel(); c.readers.Release(1) }, true
}

func (c *call) events() *request.Problem {
	ctx, leave, admitted := c.becomeReader(streamLife)
	if !admitted {
		return &request.Problem{Code: request.CodeOverloaded, RetryAfter: time.Second, Detail: "The server has too many readers. Connect again later."}
	}
	defer leave()
	known, problem := c.checkReach()
	if problem != nil {
		return problem
	}
	if c.r.Method == http.MethodHead {
		setStreamHeaders(c.w.Header())
		return nil
	}
	ctx, hangUp := context.WithCancel(ctx)
	defer hangUp()
	out := c.newStream(hangUp)
	defer out.close()
	return out.finish(c.follow(ctx, out, known))
}

// follow sends the task's events until its result, or until ctx ends.
func (c *call) follow(ctx context.Context, out *stream, known bool) (problem *request.Problem) {
	// A new EventSource cannot set the header. When it reconnects it does, and its URL is out of date.
	after := cmp.Or(c.r.Header.Get("Last-Event-ID"), c.r.URL.Query().Get("last_event_id"))
	for event, err := range c.client.Follow(ctx, c.key, after) {
		switch {
		case errors.Is(err, tasks.ErrBadEventID):
			return badRequest("The Last-Event-ID is not the id of an event. Leave it out to read from the start.")
		case ctx.Err() != nil:
			return nil
		case err != nil:
			return c.failed(err)
		}
		if !known && (event.State == nil || event.State.Phase != tasks.Unknown) {
			if known, problem = c.checkReach(); problem != nil {
				return problem
			}
		}
		if event.Kind == tasks.EventResult && event.ID == after && out.sendNoContent() {
			return nil
		}
		data, err := c.encode(event)
		if err != nil {
			return c.failed(err)
		}
		if problem := out.send(event, data); problem != nil {
			return problem
		}
	}
	return nil
}

func (c *call) encode(event tasks.Event) ([]byte, error) {
	if event.State != nil {
		return json.Marshal(c.show(*event.State))
	}
	return json.Marshal(shownProgress{event.Stream, event.Index, event.Value})
}
