package schedule

import (
	"context"
	"strings"
	"time"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/message"
	"github.com/semel/semel/internal/telemetry"
)

// Header has a tick's own time, in RFC 3339.
const Header = "Semel-Tick"

// sender stands for the consumer in the outbox.
const sender = "schedules"

const keyPrefix = "tick:"

func formatTick(tick time.Time) string { return tick.UTC().Format(time.RFC3339) }

// Key is the key of a tick's task. Stored tasks have these, so it never changes.
func Key(name string, tick time.Time) string { return keyPrefix + name + ":" + formatTick(tick) }

// TickOf returns the time of the tick that a message is, or zero. The header alone does not
// make one, since a program may have copied it to a message with another key.
func TickOf(header map[string][]string) time.Time {
	value := telemetry.Header(header, Header)
	if value == "" {
		return time.Time{}
	}
	id, _ := semel.FromHeader(header) // Without a key it is no tick.
	if !strings.HasPrefix(id.Key, keyPrefix) || !strings.HasSuffix(id.Key, ":"+value) {
		return time.Time{}
	}
	tick, _ := time.Parse(time.RFC3339, value) // Nor is it without a time.
	return tick
}

func (s *Schedule) compose(tick time.Time) (*message.Outgoing, error) {
	draft := message.Draft{Subject: s.Subject, Payload: s.Payload}
	if s.Overlap { // Several may be in the outbox at once.
		draft.OrderingKey = semel.DeriveKey("schedule", s.Name, s.Subject)
	}
	// A tick belongs to no trace of the worker that happens to send it.
	m, err := message.Compose(context.Background(), sender, semel.Identity{Scope: s.Scope, Key: Key(s.Name, tick)}, draft, message.DefaultMaxPayload)
	if err != nil {
		return nil, err
	}
	m.Message.Header[Header] = []string{formatTick(tick)}
	m.NeedsListener = true
	return m, nil
}
