package httptasks

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"

	"github.com/semel/semel/internal/canon"
	"github.com/semel/semel/internal/request"
	"github.com/semel/semel/internal/request/httpbody"
)

const (
	typeJSON  = "application/json"
	typeBytes = "application/octet-stream"
)

// readBody returns the body without its compression.
func (c *call) readBody() ([]byte, *request.Problem) {
	if problem := c.x.ReadBody(); problem != nil {
		return nil, problem
	}
	codings, limit := httpbody.Codings(c.r.Header), c.server.MaxRequest
	if len(codings) == 0 || len(c.x.Sent) == 0 {
		return c.x.Sent, nil
	}
	var plain bytes.Buffer
	var err error
	hadRoom := c.x.Parse(c.ctx, httpbody.DecoderSize(codings)+2*limit, func() { err = httpbody.Decode(&plain, c.x.Sent, codings, int64(limit)) })
	switch {
	case errors.Is(err, httpbody.ErrTooLarge):
		return nil, &request.Problem{Code: request.CodeRequestTooLarge, Detail: fmt.Sprintf("The body inflates beyond the limit of %d bytes.", limit)}
	case err != nil:
		return nil, badRequest("The body cannot be decoded as its Content-Encoding says: %.200s.", err)
	case !hadRoom || !c.x.Adopt(plain.Cap()):
		return nil, request.Overloaded()
	}
	return plain.Bytes(), nil
}

// readJSON returns a body that is JSON, whatever its Content-Type says: curl and fetch each send their own.
func (c *call) readJSON() ([]byte, *request.Problem) {
	body, problem := c.readBody()
	if problem != nil {
		return nil, problem
	}
	if len(bytes.TrimSpace(body)) == 0 {
		return nil, badRequest("The body is empty. Send JSON, such as {}.")
	}
	var err error
	if problem := c.parse(len(body), func() { _, err = canon.JSON(body) }); problem != nil {
		return nil, problem
	}
	if err != nil {
		return nil, badRequest("The body is not JSON: %s.", err)
	}
	return canon.TrimBOM(body), nil
}

// parse calls work once there is memory for parsing JSON of this size.
func (c *call) parse(size int, work func()) *request.Problem {
	if !c.x.Parse(c.ctx, request.ParseCopies*size, work) {
		return request.Overloaded()
	}
	return nil
}

func respondJSON[T any](c *call, status int, value T) *request.Problem {
	body, err := json.Marshal(value)
	if err != nil {
		return c.failed(err)
	}
	return c.respond(status, typeJSON, append(body, '\n'))
}

func (c *call) respond(status int, contentType string, body []byte) *request.Problem {
	return c.x.Respond(&request.Stored{Status: status, Header: http.Header{"Content-Type": {contentType}}, Body: body})
}
