package consumer

import (
	"context"
	"strings"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/semel/semel/internal/engine"
	"github.com/semel/semel/internal/message"
	"github.com/semel/semel/internal/pace"
	"github.com/semel/semel/internal/probe"
	"github.com/semel/semel/internal/store"
	"github.com/semel/semel/internal/subject"
	"github.com/semel/semel/internal/telemetry"
	"github.com/semel/semel/internal/text"
)

// delivery is a task and, unless it is a due row, the message to ack for it.
type delivery struct {
	engine.Task
	msg *nats.Msg
}

// process runs a batch and then settles it: commit first, ack second.
func (w *Worker) process(ctx context.Context, r *route, batch []*delivery) {
	tasks := make([]*engine.Task, len(batch))
	for i, d := range batch {
		tasks[i] = &d.Task
	}
	returned := false
	defer func() {
		for _, d := range batch {
			if !returned { // The outcome that it has so far may not have committed.
				w.engine.Logger.Error("semel: a handler or hook ended its goroutine; the task will run again", "key", d.Identity.Key)
				d.Outcome = engine.Busy
			}
			w.settle(ctx, d)
		}
	}()
	h := r.handler
	if tasks[0].Abandoning() {
		h = w.unwinder(h.Route)
	}
	w.engine.Process(ctx, h, tasks...)
	returned = true
}

// settle acks a message only if Postgres holds its outcome or a copy of it. A
// task that is running elsewhere is not acked: it may be this same message.
func (w *Worker) settle(ctx context.Context, d *delivery) {
	if !d.Outcome.Stored() {
		least := 250 * time.Millisecond
		if d.Outcome == engine.Unavailable && ctx.Err() == nil {
			w.postgresFailed(d.Err)
			least = 2 * pullWait // Or the pull that is open would bring it back until it looks like a suspect.
		}
		w.held.giveBack(d.msg, pace.Nth(min(least, w.engine.Lease), w.engine.Lease, d.Deliveries))
		return
	}
	w.outage.over.Store(true)
	if d.Outcome == engine.Parked && d.State == store.Retrying {
		w.due.Ring(d.DueIn)
	}
	w.reply(&d.Task)
	if d.msg != nil {
		probe.At(ctx, probe.Event{Step: probe.BeforeAck, Identity: d.Identity, Name: d.Message.Subject})
		w.held.ack(d.msg)
	}
}

// The headers of a reply.
const (
	headerOutcome  = "Semel-Outcome"
	headerReplayed = "Semel-Replayed"
	headerReason   = "Semel-Reason"
	headerError    = "Semel-Error"
)

// reply tells a waiting caller of an outcome that will not change by itself. It
// is a plain publish: a caller that misses it asks again.
func (w *Worker) reply(t *engine.Task) {
	to := telemetry.Header(t.Message.Header, message.HeaderReplyTo)
	if to == "" || t.Outcome == engine.Parked && t.State == store.Retrying {
		return
	}
	allowed := subject.Check(to) == nil && strings.HasPrefix(to, nats.InboxPrefix)
	if w.cfg.AllowReply != nil && subject.Check(to) == nil {
		allowed = false
		_ = w.engine.Contain(func() error { allowed = w.cfg.AllowReply(to); return nil }) // A panic is logged, and allows nothing.
	}
	if !allowed {
		w.engine.Logger.Warn("semel: a reply subject is not allowed; see Config.AllowReply", "key", t.Identity.Key, "subject", text.Clip(to, 100))
		return
	}
	msg := nats.NewMsg(to)
	switch t.Outcome {
	case engine.Conflict:
		msg.Header.Set(headerOutcome, string(store.Conflict))
	case engine.Parked:
		msg.Header.Set(headerOutcome, string(t.State))
		if msg.Header.Set(headerReason, string(t.Reason)); t.Err != nil {
			msg.Header.Set(headerError, text.Clip(t.Err.Error(), 512))
		}
	default:
		if msg.Header.Set(headerOutcome, string(t.Ending)); t.Outcome == engine.Duplicate {
			msg.Header.Set(headerReplayed, "true")
		}
		if msg.Data = t.Result; msg.Size() > w.relay.MaxPayload() {
			msg.Data = nil
			msg.Header.Set(headerError, "the result is larger than the server's max_payload")
		}
	}
	if err := w.cfg.JetStream.Conn().PublishMsg(msg); err != nil {
		w.engine.Logger.Warn("semel: a reply was not sent", "key", t.Identity.Key, "error", err)
	}
}
