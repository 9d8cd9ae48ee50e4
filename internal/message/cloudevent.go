package message

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"net/url"
	"strconv"
	"strings"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/telemetry"
)

// CloudEventKey derives a key from the event's source and id, which together name it. They
// are headers in binary mode, and members of the JSON body in structured mode.
func CloudEventKey(header map[string][]string, body []byte) (string, error) {
	contentType := strings.ToLower(telemetry.Header(header, "Content-Type"))
	source, id := attribute(header, "ce-source"), attribute(header, "ce-id")
	switch {
	case strings.HasPrefix(contentType, "application/cloudevents-batch"):
		return "", errors.New("a batch of CloudEvents has no one key; send each event by itself")
	// Over NATS a structured event may come with no headers at all.
	case strings.HasPrefix(contentType, "application/cloudevents"), source == "" && id == "":
		var event map[string]json.RawMessage
		if json.Unmarshal(bytes.TrimPrefix(body, []byte("\ufeff")), &event) != nil {
			return "", fmt.Errorf("%w: a CloudEvent needs the headers ce-source and ce-id, or a JSON object for a body", semel.ErrNoKey)
		}
		source, id = stringOf(event["source"]), stringOf(event["id"])
	}
	if source == "" || id == "" {
		return "", fmt.Errorf("%w: a CloudEvent needs both a source and an id, as strings", semel.ErrNoKey)
	}
	return semel.DeriveKey("cloudevent", source, id), nil
}

// attribute reads a header that may be quoted and percent-encoded.
func attribute(header map[string][]string, name string) string {
	value := strings.TrimSpace(telemetry.Header(header, name))
	if unquoted, err := strconv.Unquote(value); err == nil && value[0] == '"' {
		value = unquoted
	}
	if decoded, err := url.PathUnescape(value); err == nil {
		return decoded
	}
	return value
}

func stringOf(member json.RawMessage) (s string) {
	_ = json.Unmarshal(member, &s) // Anything but a string counts as missing.
	return s
}
