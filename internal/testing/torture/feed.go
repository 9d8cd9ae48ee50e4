package main

import (
	"context"
	"encoding/json"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/kit/pace"
)

const feedWindow = 500

// feed is the producer. It sends no message id, and sends again whatever is
// not confirmed, so the broker hides none of its duplicates.
type feed struct {
	js   jetstream.JetStream
	work workload

	// released counts the planned tasks that may be sent, and extra those of top-ups.
	released, extra atomic.Int64
	// sent counts the tasks that are in the stream, and copies their messages.
	sent, sentExtra, copies atomic.Int64
	// hasRoom is set while the workers keep up, and toppedUp is the Unix time of the last top-up, in milliseconds.
	hasRoom  atomic.Bool
	toppedUp atomic.Int64
}

// topUp releases a few tasks of every mode, and returns the number after the last of them.
func (f *feed) topUp() (end int) {
	f.toppedUp.Store(time.Now().UnixMilli())
	return f.work.planned + int(f.extra.Add(topUp))
}

func (f *feed) unsent() int { return int(f.released.Load() + f.extra.Load() - f.sent.Load()) }

// progress returns how many of the planned tasks are in the stream, and how many others.
func (f *feed) progress() (planned, extra int) {
	extra = int(f.sentExtra.Load())
	return int(f.sent.Load()) - extra, extra
}

func (f *feed) run(ctx context.Context) error {
	for pace.Sleep(ctx, 5*time.Millisecond) {
		planned, extra := f.progress()
		if err := f.sendRange(ctx, planned, min(int(f.released.Load())-planned, feedWindow)); err != nil {
			return err
		}
		if err := f.sendRange(ctx, f.work.planned+extra, int(f.extra.Load())-extra); err != nil {
			return err
		}
	}
	return nil
}

func (f *feed) sendRange(ctx context.Context, from, count int) error {
	var window []*nats.Msg
	for n := from; n < from+count; n++ {
		j := f.work.job(n)
		data, err := json.Marshal(j.task)
		if err != nil {
			return err
		}
		m := &nats.Msg{Subject: string(j.mode), Header: nats.Header{semel.HeaderKey: {j.key()}}, Data: data}
		window = append(window, m)
		if j.twice {
			window = append(window, m)
		}
	}
	if !publishAll(ctx, f.js, window) {
		return nil
	}
	f.copies.Add(int64(len(window)))
	f.sent.Add(int64(count))
	if from >= f.work.planned {
		f.sentExtra.Add(int64(count))
	}
	return nil
}

// publishAll reports whether the stream has confirmed every message before ctx ended.
func publishAll(ctx context.Context, js jetstream.JetStream, window []*nats.Msg) bool {
	for window = publish(js, window); len(window) > 0; window = publish(js, window) {
		if !pace.Sleep(ctx, 100*time.Millisecond) {
			return false
		}
	}
	return true
}

func publish(js jetstream.JetStream, window []*nats.Msg) (unconfirmed []*nats.Msg) {
	futures := make([]jetstream.PubAckFuture, len(window))
	for i, m := range window {
		futures[i], _ = js.PublishMsgAsync(&nats.Msg{Subject: m.Subject, Header: m.Header, Data: m.Data})
	}
	for i, future := range futures {
		if future != nil {
			select {
			case <-future.Ok():
				continue
			case <-future.Err(): //nolint:errcheck // Whatever went wrong, it is sent again.
			}
		}
		unconfirmed = append(unconfirmed, window[i])
	}
	return unconfirmed
}
