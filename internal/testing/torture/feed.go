package main

import (
	"context"
	"encoding/json"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/pace"
)

const feedWindow = 500

// feed is the producer. It sends no message id, and sends again whatever is
// not confirmed, so the broker hides none of its duplicates.
type feed struct {
	js   jetstream.JetStream
	work workload

	// released tasks may be sent; those numbered below sent are in the stream.
	released, sent, copies atomic.Int64
}

func (f *feed) unsent() int { return int(f.released.Load() - f.sent.Load()) }

func (f *feed) run(ctx context.Context) error {
	for pace.Sleep(ctx, 5*time.Millisecond) {
		from, count := int(f.sent.Load()), min(f.unsent(), feedWindow)
		var window []*nats.Msg
		for n := from; n < from+count; n++ {
			t, twice := f.work.task(n)
			data, err := json.Marshal(t)
			if err != nil {
				return err
			}
			m := &nats.Msg{Subject: string(f.work.mode(n)), Header: nats.Header{semel.HeaderKey: {t.key()}}, Data: data}
			if window = append(window, m); twice {
				window = append(window, m)
			}
		}
		for window = f.send(window); len(window) > 0; window = f.send(window) {
			if !pace.Sleep(ctx, 100*time.Millisecond) {
				return nil
			}
		}
		f.sent.Add(int64(count))
	}
	return nil
}

func (f *feed) send(window []*nats.Msg) (unconfirmed []*nats.Msg) {
	futures := make([]jetstream.PubAckFuture, len(window))
	for i, m := range window {
		futures[i], _ = f.js.PublishMsgAsync(&nats.Msg{Subject: m.Subject, Header: m.Header, Data: m.Data})
	}
	for i, future := range futures {
		if future != nil {
			select {
			case <-future.Ok():
				f.copies.Add(1)
				continue
			case <-future.Err(): //nolint:errcheck // Whatever went wrong, it is sent again.
			}
		}
		unconfirmed = append(unconfirmed, window[i])
	}
	return unconfirmed
}
