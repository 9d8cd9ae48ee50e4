package httpmemo

import (
	"bytes"
	"encoding/json"
	"net/http"
	"slices"
	"strconv"
	"strings"
)

// framing is how a part came.
type framing int

const (
	// asEvent is a server-sent event, or a frame of an AWS event stream.
	asEvent framing = iota
	// asItem is a JSON value among others.
	asItem
	// asDocument is a JSON value that opens its body, and may be all of it.
	asDocument
)

// payload has the members that matter in the formats that Semel knows.
type payload struct {
	Type     string          `json:"type"`
	Object   string          `json:"object"`
	Status   string          `json:"status"`
	CustomID string          `json:"custom_id"`
	Error    json.RawMessage `json:"error"`

	// OpenAI's chat and its many imitations.
	Choices []struct {
		Index  int             `json:"index"`
		Reason string          `json:"finish_reason"`
		Error  json.RawMessage `json:"error"`
		Delta  *struct {
			ToolCalls    []struct{} `json:"tool_calls"`
			FunctionCall *struct{}  `json:"function_call"`
		} `json:"delta"`
	} `json:"choices"`

	// OpenAI's responses.
	Item typed `json:"item"`

	// Anthropic.
	Block typed `json:"content_block"`
	Delta struct {
		Reason string `json:"stop_reason"`
	} `json:"delta"`

	// Gemini.
	Candidates []struct {
		Index   int    `json:"index"`
		Reason  string `json:"finishReason"`
		Content struct {
			Parts []contentPart `json:"parts"`
		} `json:"content"`
	} `json:"candidates"`

	// Ollama.
	Done     json.RawMessage `json:"done"`
	Response json.RawMessage `json:"response"`
	Message  struct {
		Role      string     `json:"role"`
		Content   *string    `json:"content"`
		ToolCalls []struct{} `json:"tool_calls"`
	} `json:"message"`

	// Bedrock's Converse.
	Start struct {
		ToolUse *struct{} `json:"toolUse"`
	} `json:"start"`
}

type typed struct {
	Type string `json:"type"`
}

type contentPart struct {
	FunctionCall *struct{} `json:"functionCall"`
}

func decode(data []byte) (body payload) {
	_ = json.Unmarshal(data, &body) // Any other format lacks the members, or has others of their names.
	return body
}

// formats judges the parts of one response by what providers and gateways send.
type formats struct {
	// stopped tells of each choice so far whether it has said why it stopped.
	stopped map[int]bool
}

func (f *formats) judge(part Part, framing framing) Verdict {
	body := decode(part.Data)
	switch {
	case string(part.Data) == "[DONE]":
		return Last
	case framing != asEvent && body.describesJob():
		return Unrecognised
	case isError(part.Event, body), body.choiceFailed():
		return Failed
	case len(body.Choices) > 0, len(body.Candidates) > 0:
		return f.judgeChoices(body, framing)
	case body.isOllama():
		return judgeOllama(body)
	case body.Type != "":
		return judgeEvent(body.Type, body)
	}
	return judgeEvent(part.Event, body)
}

// describesJob is true of a record such as a batch's result or a fine-tuning job,
// whose error is the answer to the request and not its failure.
func (b payload) describesJob() bool {
	answers := []string{"", "error", "response", "chat.completion", "chat.completion.chunk", "text_completion"}
	return b.CustomID != "" || !slices.Contains(answers, b.Object)
}

// isError is true of a part that no reader takes for an answer.
func isError(event string, b payload) bool {
	switch {
	case event == "error", b.Type == "error", b.Object == "error":
		return true
	case b.Type == "response.failed", b.Object == "response" && b.Status == "failed":
		return true
	}
	return saysSomething(b.Error)
}

// choiceFailed is true of the failures that OpenRouter puts inside a choice.
func (b payload) choiceFailed() bool {
	for _, choice := range b.Choices {
		if choice.Reason == "error" || saysSomething(choice.Error) {
			return true
		}
	}
	return false
}

// saysSomething is false of the blanks that some servers send for "no error".
func saysSomething(value json.RawMessage) bool {
	var members map[string]json.RawMessage
	if json.Unmarshal(value, &members) != nil {
		return !isBlank(value)
	}
	for _, member := range members {
		if !isBlank(member) {
			return true
		}
	}
	return false
}

func isBlank(value json.RawMessage) bool {
	return slices.Contains([]string{"", "null", "false", "0", `""`, "[]", "{}"}, string(value))
}

func (f *formats) judgeChoices(body payload, framing framing) Verdict {
	if f.stopped == nil {
		f.stopped = map[int]bool{}
	}
	streamed, callsTool := framing != asDocument, false
	for _, choice := range body.Choices {
		f.stopped[choice.Index] = f.stopped[choice.Index] || choice.Reason != ""
		if delta := choice.Delta; delta != nil {
			streamed = true
			callsTool = callsTool || len(delta.ToolCalls) > 0 || delta.FunctionCall != nil
		}
	}
	for _, candidate := range body.Candidates {
		f.stopped[candidate.Index] = f.stopped[candidate.Index] || candidate.Reason != ""
		callsTool = callsTool || slices.ContainsFunc(candidate.Content.Parts, func(p contentPart) bool { return p.FunctionCall != nil })
	}
	some, all := false, true
	for _, stopped := range f.stopped {
		some, all = some || stopped, all && stopped
	}
	switch {
	case all, !streamed:
		return MayEnd
	case some, callsTool:
		return Hold
	}
	return More
}

// isOllama asks for more than "done", which the status of any job may have.
func (b payload) isOllama() bool {
	hasText := bytes.HasPrefix(b.Response, []byte(`"`)) || b.Message.Role != "" || b.Message.Content != nil
	return hasText && (string(b.Done) == "true" || string(b.Done) == "false")
}

func judgeOllama(body payload) Verdict {
	switch {
	case string(body.Done) == "true":
		return Last
	case len(body.Message.ToolCalls) > 0:
		return Hold
	}
	return More
}

// callersTools are the blocks and items that ask the caller to do something.
var callersTools = []string{
	"tool_use", "function_call", "custom_tool_call", "computer_call", "local_shell_call", "shell_call",
	"apply_patch_call", "mcp_approval_request",
}

// judgeEvent knows the events of Anthropic, OpenAI and Bedrock's Converse. One that
// closes a block is left unrecognised, so that the last of them waits for the store.
func judgeEvent(kind string, body payload) Verdict {
	if slices.Contains(callersTools, body.Block.Type) || slices.Contains(callersTools, body.Item.Type) || body.Start.ToolUse != nil {
		return Hold
	}
	switch kind {
	case "message_stop", "response.completed", "response.incomplete", "transcript.text.done", "speech.audio.done":
		return Last
	case "messageStop":
		return MayEnd
	case "message_delta":
		if body.Delta.Reason == "" {
			return Hold
		}
		return MayEnd
	case "message_start", "content_block_start", "content_block_delta", "messageStart", "contentBlockDelta",
		"transcript.text.delta", "speech.audio.delta":
		return More
	}
	if strings.HasPrefix(kind, "response.") && !strings.HasSuffix(kind, ".done") {
		return More
	}
	return Unrecognised
}

// statusOf returns the status that a gateway would have sent, had it known of the
// error before it sent 200. OpenRouter gives it as a number, and LiteLLM as a string.
func statusOf(part Part) int {
	body := decode(part.Data)
	reports := []json.RawMessage{body.Error, part.Data}
	for _, choice := range body.Choices {
		reports = append(reports, choice.Error)
	}
	for _, report := range reports {
		var cause struct {
			Code json.RawMessage `json:"code"`
		}
		_ = json.Unmarshal(report, &cause) // An error may be only a text.
		if code, _ := strconv.Atoi(strings.Trim(string(cause.Code), `"`)); code >= 400 && code < 600 {
			return code
		}
	}
	return http.StatusBadGateway
}
