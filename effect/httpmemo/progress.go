package httpmemo

import (
	"bytes"
	"encoding/json"
	"strings"

	"github.com/semel/semel/internal/canon"
)

// progress follows a stream of events. A proxy may end a broken stream cleanly,
// so where the format has a closing event, only that shows that it is whole.
type progress struct {
	// began is set by any event, and announcesEnd by one of a format that has a closing event.
	began, announcesEnd bool
	// finishing is set once the model has said why it stopped.
	finishing bool
	// mayJustStop is set if the format's servers may leave out the closing event from here on.
	mayJustStop    bool
	closed, failed bool
}

func (p *progress) mayEnd() bool { return p.began && (!p.announcesEnd || p.mayJustStop) }

// payload has the members that matter in OpenAI's two formats, Anthropic's and Gemini's.
type payload struct {
	Type    string          `json:"type"`
	Error   json.RawMessage `json:"error"`
	Choices []struct {
		Reason string `json:"finish_reason"`
	} `json:"choices"`
	Candidates []struct {
		Reason string `json:"finishReason"`
	} `json:"candidates"`
}

func (p *progress) note(event []byte) {
	name, data := fields(event)
	if name == "ping" || name == "" && len(data) == 0 {
		return
	}
	p.began = true
	if string(data) == "[DONE]" {
		p.closed = true
		return
	}
	var body payload
	_ = json.Unmarshal(data, &body) // Any other format has none of the members.
	hasError := len(body.Error) > 0 && string(body.Error) != "null"
	switch kind := body.Type; {
	case hasError, name == "error", kind == "error", kind == "response.failed":
		p.failed = true
	case kind == "message_stop", kind == "response.completed", kind == "response.incomplete":
		p.closed = true
	case kind == "message_delta":
		p.finishing = true
	case kind == "message_start", strings.HasPrefix(kind, "response."), body.Choices != nil, body.Candidates != nil:
		p.announcesEnd = true
	}
	for _, choice := range body.Choices {
		p.stopped(choice.Reason)
	}
	for _, candidate := range body.Candidates {
		p.stopped(candidate.Reason)
	}
}

// stopped notes a choice's reason for stopping. One with none is still being written.
func (p *progress) stopped(reason string) {
	p.mayJustStop = reason != ""
	p.finishing = p.finishing || p.mayJustStop
}

func fields(event []byte) (name string, data []byte) {
	for line := range bytes.Lines(canon.TrimBOM(event)) {
		field, value, _ := bytes.Cut(line, []byte(":"))
		switch string(field) {
		case "event":
			name = string(bytes.TrimSpace(value))
		case "data":
			data = append(data, value...)
		}
	}
	return name, bytes.TrimSpace(data)
}
