package consumer

import (
	"fmt"
	"time"
)

// maxBatch keeps a batch's locks and its memory within reason.
const maxBatch = 10_000

// Option changes how one handler is run.
type Option func(*settings)

type settings struct {
	codec     Codec
	json      bool
	fields    []string
	timeout   time.Duration
	group     int
	batchSize int
	perScope  int
	invalid   error

	fingerprint func(subject string, payload []byte) ([]byte, error)
}

// Codec encodes a handler's payloads and results, what it emits, and what it sends and
// gets through package await, except signals. The default is JSON, which passes a
// []byte through as it is, and refuses a value that it would lose a part of. What
// another codec keeps is that codec's affair.
type Codec interface {
	Marshal(v any) ([]byte, error)
	Unmarshal(data []byte, v any) error
}

// CanonicalCodec is a [Codec] for a format that has many encodings of one value, as
// protobuf and ciphers have.
type CanonicalCodec interface {
	Codec
	// Canonical returns what is fingerprinted in place of the payload that v, a task's
	// Data, was decoded from. It must give equal values the same form in every release
	// of your program. JSON counts by its value, and [Fields] applies to it.
	Canonical(v any) ([]byte, error)
}

// WithCodec sets the handler's codec. Unless that is a [CanonicalCodec], a payload that
// is not JSON is fingerprinted byte for byte, so producers must encode one value in one way.
func WithCodec(codec Codec) Option {
	return func(s *settings) { s.codec, s.json = codec, false }
}

// Fields names the members of a JSON payload, as dotted paths, that make it the
// same task. By default all of it must match, and a duplicate that differs in
// any member is a conflict. Changing the list makes conflicts of the duplicates
// of earlier tasks. A task is dead if a path is neither in the handler's type nor
// in its payload.
func Fields(paths ...string) Option { return func(s *settings) { s.fields = paths } }

// Timeout ends the handler's context after d; 0 means never. The default is one
// minute, or never for a long handler. In a group it bounds the whole group.
func Timeout(d time.Duration) Option {
	return func(s *settings) {
		if s.timeout = d; d < 0 {
			s.invalid = fmt.Errorf("its Timeout of %s is negative", d)
		}
	}
}

// GroupCommit lets up to n tasks that are waiting share one transaction, for a
// handler given to [Handle]. It never waits to fill a group, and never mixes
// scopes. 256 suits most handlers, and the most is 10,000.
//
// The tasks of a group see each other's writes, and share SET LOCAL, now() and
// locks. If one fails, the others are rolled back and run again, which costs
// them no attempt.
func GroupCommit(n int) Option {
	return func(s *settings) { s.group = s.size("GroupCommit", n) }
}

// BatchSize is the most tasks that a handler given to [HandleBatch] gets at
// once. The default is 500, and the most is 10,000.
func BatchSize(n int) Option {
	return func(s *settings) { s.batchSize = s.size("BatchSize", n) }
}

// PerScope lets at most n of one scope's tasks run in this handler at once, over
// all copies. A task that is parked does not count. It implies [Config.Fair].
func PerScope(n int) Option {
	return func(s *settings) {
		s.perScope = n
		if n < 1 {
			s.invalid = fmt.Errorf("its PerScope is %d, and must be at least 1", n)
		}
	}
}

func (s *settings) size(option string, n int) int {
	if n < 1 || n > maxBatch {
		s.invalid = fmt.Errorf("its %s is %d, and must be from 1 to %d", option, n, maxBatch)
	}
	return n
}
