package consumer

import (
	"github.com/semel/semel/internal/message"
)

// CloudEventKey is a [Config.Key] for CloudEvents, in binary or structured mode.
// The key is semel.DeriveKey("cloudevent", source, id).
func CloudEventKey(m Message) (string, error) { return message.CloudEventKey(m.Header, m.Payload) }
