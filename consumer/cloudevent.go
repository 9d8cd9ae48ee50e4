package consumer

import "github.com/semel/semel/internal/cloudevent"

// CloudEventKey is a [Config.Key] for CloudEvents, in binary or structured mode.
// The key is semel.DeriveKey("cloudevent", source, id).
func CloudEventKey(m Message) (string, error) { return cloudevent.Key(m.Header, m.Payload) }
