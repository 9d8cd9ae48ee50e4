package broker

import (
	"errors"
	"fmt"
	"time"

	"github.com/nats-io/nats.go/jetstream"
)

// FenceKey is the stream metadata that asks relays to publish behind a fence. Its
// value is the server's timeout for an atomic batch, which is 10s by default.
const FenceKey = "semel.fence"

// Fence returns how long a staged batch can still be committed on a fenced stream,
// and 0 for any other. The error says why a fence that was asked for cannot work.
func Fence(config *jetstream.StreamConfig) (time.Duration, error) {
	value, asked := config.Metadata[FenceKey]
	if !asked {
		return 0, nil
	}
	timeout, err := time.ParseDuration(value)
	switch {
	case err != nil || timeout <= 0:
		return 0, fmt.Errorf("its metadata %s is %q, and must be the server's batch timeout, such as 10s", FenceKey, value)
	case !Since214(config.Metadata): // An older server cannot commit a batch without adding a message to it.
		return 0, errors.New("a fence needs NATS 2.14 or later")
	case !config.AllowAtomicPublish:
		return 0, errors.New("a fence needs AllowAtomicPublish")
	case config.RePublish != nil:
		return 0, errors.New("it has RePublish, and a stream that is fed by it would not store fenced messages")
	}
	return timeout, nil
}
