package outbox

import "time"

// Option changes how one message is sent.
type Option func(*Options)

// Options is what an [Option] sets.
type Options struct {
	// Header is set by [Header].
	Header map[string][]string
	// Delay is set by [Delay].
	Delay time.Duration
	// OrderingKey is set by [OrderingKey].
	OrderingKey string
}

// Header adds a header. Status, Idempotency-Key, and names that start with
// Nats- or Semel- are refused, except for Semel-Reply-To. So is a value with a
// control character or with white space around it, which the client would alter.
func Header(name, value string) Option {
	return func(o *Options) {
		if o.Header == nil {
			o.Header = map[string][]string{}
		}
		o.Header[name] = append(o.Header[name], value)
	}
}

// Delay keeps the message in the outbox for d.
func Delay(d time.Duration) Option { return func(o *Options) { o.Delay = d } }

// OrderingKey publishes the message only after the earlier ones with this
// ordering key and scope are stored. A delayed or stuck message holds up those
// behind it, and no others. Between transactions that overlap, and share no
// lock, there is no earlier or later.
func OrderingKey(key string) Option { return func(o *Options) { o.OrderingKey = key } }
