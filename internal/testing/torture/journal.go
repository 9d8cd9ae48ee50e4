package main

import (
	"context"
	"slices"
	"sync"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

// journal is the producers' way to the broker. While it records, it keeps what
// they publish, as a producer must that is to survive a broker's loss of data.
type journal struct {
	jetstream.JetStream
	// Every publish holds gate for reading.
	gate      sync.RWMutex
	recording bool

	mu       sync.Mutex
	messages []*nats.Msg
}

func (j *journal) Publish(ctx context.Context, subject string, data []byte, options ...jetstream.PublishOpt) (*jetstream.PubAck, error) {
	return j.PublishMsg(ctx, &nats.Msg{Subject: subject, Data: data}, options...)
}

func (j *journal) PublishMsg(ctx context.Context, m *nats.Msg, options ...jetstream.PublishOpt) (*jetstream.PubAck, error) {
	j.gate.RLock()
	defer j.gate.RUnlock()
	j.keep(m)
	return j.JetStream.PublishMsg(ctx, m, options...)
}

func (j *journal) PublishMsgAsync(m *nats.Msg, options ...jetstream.PublishOpt) (jetstream.PubAckFuture, error) {
	j.gate.RLock()
	defer j.gate.RUnlock()
	j.keep(m)
	return j.JetStream.PublishMsgAsync(m, options...)
}

func (j *journal) keep(m *nats.Msg) {
	if j.recording {
		j.mu.Lock()
		defer j.mu.Unlock()
		j.messages = append(j.messages, &nats.Msg{Subject: m.Subject, Header: m.Header, Data: m.Data})
	}
}

// record returns once every message that is confirmed from now on will be kept.
func (j *journal) record() {
	j.gate.Lock()
	defer j.gate.Unlock()
	<-j.PublishAsyncComplete() // Each has a timeout.
	j.recording = true
}

// resendAfter holds back new messages during a loss, and until all that was kept
// has been sent again. That ends the recording.
func (j *journal) resendAfter(ctx context.Context, loss func() error) error {
	j.gate.Lock()
	defer j.gate.Unlock()
	kept := j.messages
	j.recording, j.messages = false, nil
	if err := loss(); err != nil {
		return err
	}
	for window := range slices.Chunk(kept, feedWindow) {
		err := await(ctx, "the producer to send its tasks again", func(context.Context) (bool, error) {
			window = publish(j.JetStream, window)
			return len(window) == 0, nil
		})
		if err != nil {
			return err
		}
	}
	return nil
}
