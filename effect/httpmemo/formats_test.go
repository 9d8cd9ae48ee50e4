package httpmemo_test

import (
	"encoding/base64"
	"encoding/binary"
	"errors"
	"hash/crc32"
	"io"
	"strings"
	"testing"
)

const (
	plain  = "text/plain"
	frames = "application/vnd.amazon.eventstream"

	ollamaWord = `{"model":"m","message":{"role":"assistant","content":"hi"},"done":false}` + "\n"
	ollamaDone = `{"model":"m","message":{"role":"assistant","content":""},"done":true}` + "\n"
	geminiWord = `{"candidates":[{"content":{"parts":[{"text":"hi"}]}}]}`
	geminiStop = `{"candidates":[{"finishReason":"STOP"}]}`
	stopReason = `{"type":"message_delta","delta":{"stop_reason":"end_turn"}}`
)

func sse(data ...string) string { return "data: " + strings.Join(data, "\n\ndata: ") + "\n\n" }

// frame is a message of an AWS event stream.
func frame(kind, event, payload string) string {
	var headers []byte
	for _, header := range [][2]string{{":" + kind + "-type", event}, {":message-type", kind}} {
		headers = append(append(headers, byte(len(header[0]))), header[0]...)
		headers = append(append(headers, 7, 0, byte(len(header[1]))), header[1]...)
	}
	out := binary.BigEndian.AppendUint32(nil, uint32(16+len(headers)+len(payload)))
	out = binary.BigEndian.AppendUint32(out, uint32(len(headers)))
	out = binary.BigEndian.AppendUint32(out, crc32.ChecksumIEEE(out))
	out = append(append(out, headers...), payload...)
	return string(binary.BigEndian.AppendUint32(out, crc32.ChecksumIEEE(out)))
}

func chunk(event string) string {
	return frame("event", "chunk", `{"bytes":"`+base64.StdEncoding.EncodeToString([]byte(event))+`"}`)
}

func TestAWholeAnswerIsStoredWhateverItsLabel(t *testing.T) {
	m := newModel(t, echo)
	for name, c := range map[string]struct{ kind, body string }{
		"json":                  {document, `{"n": 9007199254740993}`},
		"padded json":           {document, "\ufeff\n   \n{\n \"choices\": [{\"message\": {}}]\n}\n"},
		"json as events":        {events, `{"choices":[{"message":{},"finish_reason":"stop"}]}`},
		"empty list":            {document, `[]`},
		"null error":            {document, `{"object":"response","status":"completed","error":null}`},
		"blank error":           {document, `{"error":{"code":0,"message":""},"text":"hi"}`},
		"failed job":            {document, `{"object":"fine_tuning.job","error":{"code":"bad_file"}}`},
		"running job":           {document, `{"name":"operations/1","done":false}`},
		"batch results":         {lines, `{"custom_id":"a","error":{"code":"expired"}}` + "\n" + `{"custom_id":"b"}` + "\n"},
		"words on tokens":       {document, `{"content":[{"input":{"access_token":"x"}}]}`},
		"audio":                 {"audio/mpeg", strings.Repeat("\xff\x00\xfe", 50_000)},
		"file":                  {"image/png", "\x89PNG\r\n\x1a\n\x00\x00\x00\x0d\xff"},
		"transcript":            {plain, "[Music] hello"},
		"subtitles":             {plain, "1\n00:00:01,000 --> 00:00:02,000\nhello\n"},
		"text like a field":     {plain, "data: what we have"},
		"chat":                  {events, word + stop + done},
		"chat as text":          {plain, word + stop + done},
		"chat as json":          {document, ": PROCESSING\n\n" + word + stop + done},
		"long chat":             {events, strings.Repeat(word[:39]+strings.Repeat("ab", 500)+word[39:], 10_000) + done},
		"chat, no done":         {events, word + stop},
		"chat, no blank line":   {events, word + strings.TrimSpace(stop)},
		"chat, usage, no done":  {events, word + stop + sse(`{"choices":[{"delta":{"content":""}}],"usage":{}}`)},
		"message":               {events, start + "event: message_stop\r\ndata: {\"type\":\"message_stop\"}\r\n\r\n"},
		"message, no closing":   {events, start + sse(stopReason)},
		"response":              {events, sse(`{"type":"response.created"}`, `{"type":"response.completed"}`)},
		"gemini":                {events, sse(geminiWord, geminiStop)},
		"gemini's array":        {document, "[" + geminiWord + "\r\n,\r\n" + geminiStop + "]"},
		"gemini blocks prompt":  {events, sse(`{"promptFeedback":{"blockReason":"SAFETY"}}`)},
		"ollama":                {lines, ollamaWord + ollamaDone},
		"ollama as json":        {document, ollamaWord + ollamaDone},
		"bedrock's converse":    {frames, frame("event", "messageStart", "{}") + frame("event", "messageStop", "{}") + frame("event", "metadata", "{}")},
		"bedrock's chunks":      {frames, chunk(`{"type":"message_start"}`) + chunk(`{"type":"message_stop"}`)},
		"events of other kinds": {events, sse("one", "two")},
	} {
		for _, sent := range []string{c.body, `"again"`} {
			if got, err := m.ask(name, c.kind, sent); err != nil || got != c.body {
				t.Errorf("%s: got %.80q, %v", name, got, err)
			}
		}
	}
	if n := m.Count(`SELECT count(*) FROM semel.journal_memos WHERE position('secret' IN value) > 0`); n > 0 {
		t.Errorf("%d memos hold a credential", n)
	}
}

func TestAnyOtherSuccessIsAnErrorAndIsNotStored(t *testing.T) {
	m := newModel(t, echo)
	cut, converse := io.ErrUnexpectedEOF, frame("event", "messageStart", "{}")
	for name, c := range map[string]struct {
		kind, body string
		// want is nil for any error.
		want error
	}{
		"error":                {document, `{"error":{"code":429}}`, statusError(429)},
		"error as text":        {plain, "{\n\"error\": {\"code\": \"503\"}\n}", statusError(503)},
		"error as events":      {events, `{"error":"overloaded"}`, statusError(502)},
		"error as first event": {events, ": PROCESSING\n\n" + sse(`{"error":{"code":429}}`), statusError(429)},
		"error in a choice":    {document, `{"choices":[{"error":{"code":504}}]}`, statusError(504)},
		"error object":         {document, `{"object":"error","code":400}`, statusError(400)},
		"failed response":      {document, `{"object":"response","status":"failed"}`, statusError(502)},
		"error in an array":    {document, "[" + geminiWord + `,{"error":{"code":503}}]`, statusError(503)},
		"page of apology":      {"text/html", "<html>Sorry</html>", nil},
		"nothing":              {document, "", cut},
		"half of json":         {document, `{"n":`, cut},
		"half of json as text": {plain, `{"n":`, cut},
		"half a chat":          {events, word + word, cut},
		"half a chat as text":  {plain, word + word, cut},
		"one choice of two":    {events, word + sse(`{"choices":[{"index":1,"finish_reason":"stop"}]}`), cut},
		"half an event":        {events, "data: one\n\ndata: tw", cut},
		"no event":             {events, ": waiting\n\n", cut},
		"garbled event":        {events, word + sse("upstream timed out") + done, nil},
		"chat error":           {events, word + sse(`{"error":{"message":"overloaded"}}`) + done, nil},
		"chat stops for error": {events, word + sse(`{"choices":[{"finish_reason":"error"}]}`) + done, nil},
		"half a message":       {events, start + sse(`{"type":"message_delta"}`), cut},
		"message error":        {events, start + "event: error\ndata: {}\n\n", nil},
		"half a response":      {events, sse(`{"type":"response.created"}`), cut},
		"response fails":       {events, sse(`{"type":"response.created"}`, `{"type":"response.failed"}`), nil},
		"half of gemini":       {document, "[" + geminiWord + "]", cut},
		"ollama error":         {lines, ollamaWord + `{"error":"out of memory"}` + "\n", nil},
		"half of ollama":       {lines, ollamaWord + ollamaWord, cut},
		"one line of ollama":   {document, `{"response":"hi","done":false}`, cut},
		"half a line":          {lines, ollamaWord + ollamaDone[:20], cut},
		"half of converse":     {frames, converse, cut},
		"half a frame":         {frames, converse + converse[:20], cut},
		"half of chunks":       {frames, chunk(`{"type":"message_start"}`), cut},
		"bedrock throttles":    {frames, frame("exception", "throttlingException", "{}"), statusError(502)},
	} {
		if got, err := m.ask(name, c.kind, c.body); err == nil || c.want != nil && !errors.Is(err, c.want) {
			t.Errorf("%s: got %.80q, %v", name, got, err)
		}
		if rerun, err := m.ask(name, document, `"again"`); err != nil || rerun != `"again"` {
			t.Errorf("%s: the rerun got %.80q, %v", name, rerun, err)
		}
	}
}
