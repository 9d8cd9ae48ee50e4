package broker

import (
	"time"

	"github.com/nats-io/nats.go/jetstream"
)

// A stream that is made anew uses its sequences again, so much depends on telling it from the
// one before. Its Created alone does not: NATS 2.10 to 2.12 moves that forward when a stream is
// updated between two restarts. So compare Began with what Seen gave earlier.

// Began is the earliest time at which a stream is known to have existed.
func Began(info *jetstream.StreamInfo) time.Time {
	if info.State.Msgs > 0 && info.State.FirstTime.Before(info.Created) {
		return info.State.FirstTime
	}
	return info.Created
}

// Seen is the latest such time, by the stream's own clock.
func Seen(info *jetstream.StreamInfo) time.Time {
	if info.State.LastTime.After(info.Created) {
		return info.State.LastTime
	}
	return info.Created
}
