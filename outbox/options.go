package outbox

import (
	"time"

	"github.com/semel/semel"
)

// Option changes how one message is sent.
type Option func(*Options)

// Options is what an [Option] sets.
type Options struct {
	// Header is set by [Header] and [Expires].
	Header map[string][]string
	// Delay is set by [Delay].
	Delay time.Duration
	// OrderingKey is set by [OrderingKey].
	OrderingKey string
}

// Header adds a header. Status, Idempotency-Key, and names that start with
// Nats- or Semel- are refused, except for Semel-Reply-To and Semel-Expires. So is a value
// with a control character or with white space around it, which the client would alter.
func Header(name, value string) Option {
	return func(o *Options) {
		if o.Header == nil {
			o.Header = map[string][]string{}
		}
		o.Header[name] = append(o.Header[name], value)
	}
}

// Expires sets the time by which the message's task must begin. One that has not never
// runs, and ends as expired. The zero time sets none.
func Expires(at time.Time) Option {
	if at.IsZero() {
		return func(*Options) {}
	}
	return Header(semel.HeaderExpires, at.UTC().Format(time.RFC3339Nano))
}

// Delay keeps the message in the outbox for d.
func Delay(d time.Duration) Option { return func(o *Options) { o.Delay = d } }

// OrderingKey publishes the message only after the earlier ones with this
// ordering key and scope are stored. A delayed or stuck message holds up those
// behind it, and no others. Between transactions that overlap, and share no
// lock, there is no earlier or later.
func OrderingKey(key string) Option { return func(o *Options) { o.OrderingKey = key } }
