package gateway

import (
	"bytes"
	"encoding/json"
	"maps"
	"slices"

	"github.com/modelcontextprotocol/go-sdk/jsonrpc"

	"github.com/semel/semel/internal/canon"
	"github.com/semel/semel/internal/kit/redact"
	"github.com/semel/semel/internal/request/mcpmeta"
)

const (
	methodCall        = "tools/call"
	methodList        = "tools/list"
	methodCancelled   = "notifications/cancelled"
	methodListChanged = "notifications/tools/list_changed"

	// maxMembers bounds an object that the gateway looks into, each of whose members costs more than its text.
	maxMembers = 4096
)

// object is a JSON object whose members stay as they were written. The SDK's
// types would drop the members that they do not know, and round large numbers.
type object map[string]json.RawMessage

// parse returns nil if data is not a JSON object.
func parse(data []byte) object {
	if !json.Valid(data) {
		return nil
	}
	return split(data)
}

// split is parse for valid JSON. The members are slices of data, where
// encoding/json would copy a large message once for each level.
func split(data []byte) object {
	if data = bytes.TrimSpace(data); len(data) == 0 || data[0] != '{' {
		return nil
	}
	o, depth, start, colon := object{}, 0, 1, 0
	for i := 0; i < len(data); i++ {
		switch c := data[i]; {
		case c == '"':
			for i++; data[i] != '"'; i++ {
				if data[i] == '\\' {
					i++
				}
			}
		case c == '{' || c == '[':
			depth++
		case depth > 1 && (c == '}' || c == ']'):
			depth--
		case depth == 1 && c == ':':
			colon = i
		case depth == 1 && (c == ',' || c == '}') && colon > start:
			var name string
			if len(o) == maxMembers || json.Unmarshal(data[start:colon], &name) != nil {
				return nil
			}
			o[name], start = slices.Clip(bytes.TrimSpace(data[colon+1:i])), i+1
		}
	}
	return o
}

// batchHas reports whether data is a JSON array, and whether one of its objects matches.
func batchHas(data []byte, match func(object) bool) (isBatch, found bool) {
	decoder := json.NewDecoder(bytes.NewReader(data))
	if opening, _ := decoder.Token(); opening != json.Delim('[') || !json.Valid(data) {
		return false, false
	}
	for !found && decoder.More() {
		var item json.RawMessage
		_ = decoder.Decode(&item) // It is valid.
		message := split(item)
		if message == nil {
			return false, false
		}
		isBatch, found = true, match(message)
	}
	return isBatch, found
}

// encode writes a value on one line. It is for values that always encode.
func encode[T any](value T) json.RawMessage {
	var b bytes.Buffer
	encoder := json.NewEncoder(&b)
	encoder.SetEscapeHTML(false)
	_ = encoder.Encode(value)
	return bytes.TrimSuffix(b.Bytes(), []byte("\n"))
}

// member returns the zero value if the member is absent or of another type.
func member[T any](o object, name string) (value T) {
	_ = json.Unmarshal(o[name], &value)
	return value
}

func (o object) text(name string) string  { return member[string](o, name) }
func (o object) child(name string) object { return split(o[name]) }
func (o object) has(name string) bool     { return !mcpmeta.IsNull(o[name]) }

// with returns a copy that has the member.
func (o object) with(name string, value json.RawMessage) object {
	changed := object{}
	maps.Copy(changed, o)
	changed[name] = value
	return changed
}

func (o object) without(name string) object {
	changed := maps.Clone(o)
	delete(changed, name)
	return changed
}

func (o object) method() string   { return o.text("method") }
func (o object) isRequest() bool  { return o.has("method") && o.has("id") }
func (o object) isResponse() bool { return !o.has("method") && (o["result"] != nil || o.has("error")) }
func (o object) errorCode() int64 { return member[int64](o.child("error"), "code") }

// idOf spells an id in one way, however its sender escaped it.
func idOf(raw json.RawMessage) string {
	if canonical, err := canon.JSON(raw); err == nil {
		return string(canonical)
	}
	return string(raw)
}

var version = encode("2.0")

func newRequest(id json.RawMessage, method string, params object) object {
	return object{"jsonrpc": version, "id": id, "method": encode(method), "params": encode(params)}
}

func response(result object) object { return object{"jsonrpc": version, "result": encode(result)} }

// protocolError is a JSON-RPC error. A nil id is written as null.
func protocolError(id json.RawMessage, code int, message string) object {
	return object{"jsonrpc": version, "id": id, "error": encode(object{"code": encode(code), "message": encode("semel mcp: " + redact.Text(message))})}
}

// readClient parses what a client has sent. The message is nil for a batch,
// which passes through whole. Whatever could hide a call from the gateway and
// still be run by a lenient server is refused.
func readClient(data []byte) (message, refusal object) {
	if message = parse(data); message != nil {
		if message.method() == methodCall && !message.isRequest() {
			return nil, protocolError(nil, jsonrpc.CodeInvalidRequest, "tools/call needs an id")
		}
		return message, nil
	}
	isBatch, hasCall := batchHas(data, func(message object) bool { return message.method() == methodCall })
	if !isBatch {
		return nil, protocolError(nil, jsonrpc.CodeParseError, "the message is not a JSON-RPC object")
	}
	if hasCall {
		return nil, protocolError(nil, jsonrpc.CodeInvalidRequest, "tools/call cannot be part of a batch; send it by itself")
	}
	return nil, nil
}
