package httptasks

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"strings"
	"time"

	"github.com/semel/semel/internal/canon"
	"github.com/semel/semel/internal/request"
	"github.com/semel/semel/tasks"
)

func (c *call) signal() *request.Problem {
	id, problem := c.headerKey()
	if problem != nil {
		return problem
	}
	payload, problem := c.readJSON()
	if problem != nil {
		return problem
	}
	return c.give(func(ctx context.Context) (tasks.Receipt, error) {
		return c.client.SignalWithID(ctx, nil, c.key, c.name, id, payload)
	})
}

func (c *call) message() *request.Problem {
	id, problem := c.headerKey()
	if problem != nil {
		return problem
	}
	if id == "" {
		return request.KeyMissing()
	}
	payload, problem := c.readJSON()
	if problem != nil {
		return problem
	}
	return c.give(func(ctx context.Context) (tasks.Receipt, error) {
		return c.client.Send(ctx, nil, c.key, c.name, id, payload)
	})
}

func (c *call) cancel() *request.Problem {
	body, problem := c.readBody()
	if problem != nil {
		return problem
	}
	var why struct {
		Reason string `json:"reason"`
	}
	if body = bytes.TrimSpace(canon.TrimBOM(body)); len(body) > 0 && json.Unmarshal(body, &why) != nil {
		return badRequest(`The body of a cancel is empty, or JSON such as {"reason": "no longer needed"}.`)
	}
	return c.give(func(ctx context.Context) (tasks.Receipt, error) { return c.client.Cancel(ctx, nil, c.key, why.Reason) })
}

// give answers with the receipt of what send gives to the task.
func (c *call) give(send func(context.Context) (tasks.Receipt, error)) *request.Problem {
	if _, problem := c.checkReach(); problem != nil {
		return problem
	}
	ctx, cancel := c.bounded()
	defer cancel()
	receipt, err := send(ctx)
	switch {
	case errors.Is(err, tasks.ErrBadSignal):
		return badRequest("Nothing was sent: %s.", strings.TrimPrefix(err.Error(), "semel: "))
	case errors.Is(err, tasks.ErrMailboxFull):
		return &request.Problem{Code: request.CodeMailboxFull, RetryAfter: time.Second,
			Detail: "The mailbox has too many unread messages. Send this one again later, with the same key."}
	case err != nil:
		return c.failed(err)
	}
	return respondJSON(c, http.StatusOK, receipt)
}
