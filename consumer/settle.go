package consumer

import (
	"context"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/semel/semel/internal/broker"
	"github.com/semel/semel/internal/kit/pace"
	"github.com/semel/semel/internal/kit/probe"
	"github.com/semel/semel/internal/kit/text"
	"github.com/semel/semel/internal/message"
	"github.com/semel/semel/internal/message/subject"
	"github.com/semel/semel/internal/queue"
	"github.com/semel/semel/internal/schema"
	"github.com/semel/semel/internal/task"
	"github.com/semel/semel/internal/telemetry"
)

// process runs a batch, and settles each task once it has its result: commit
// first, ack second.
func (w *Worker) process(ctx context.Context, batch []*queue.Delivery) {
	if err := w.checkForLoss(ctx, batch); err != nil {
		for _, d := range batch {
			w.settle(ctx, d, task.Result{Outcome: task.Unavailable, Err: err})
		}
		return
	}
	arrivals := make([]*task.Arrival, len(batch))
	for i, d := range batch {
		arrivals[i] = &d.Arrival
	}
	w.engine.Process(ctx, batch[0].Route.Handler, arrivals, func(i int, result task.Result) { w.settle(ctx, batch[i], result) })
	w.watch.Worked()
}

// settle acks a message only if Postgres holds its outcome or a copy of it. A
// task that is running elsewhere is not acked: it may be this same message.
func (w *Worker) settle(ctx context.Context, d *queue.Delivery, r task.Result) {
	w.scheduler.Report(d, r)
	if !r.Outcome.Stored() {
		least := 250 * time.Millisecond
		if r.Outcome == task.Unavailable && ctx.Err() == nil {
			w.postgresFailed(r.Err)
			least = broker.PastOpenPull // Or it would keep coming back until it looks like a suspect.
		}
		w.feed.GiveBack(d.Msg, pace.Nth(min(least, w.engine.Lease), w.engine.Lease, d.Deliveries))
		return
	}
	w.outage.over.Store(true)
	w.reply(&d.Arrival, r)
	if d.Msg != nil {
		probe.At(ctx, probe.Event{Step: probe.BeforeAck, Identity: d.Identity, Name: d.Message.Subject})
		w.feed.Ack(d.Msg)
	}
}

// The headers of a reply.
const (
	headerOutcome  = message.HeaderOutcome
	headerReplayed = "Semel-Replayed"
	headerReason   = "Semel-Reason"
	headerError    = "Semel-Error"
)

// causeErased is the error header of a task that is done, and whose result was erased.
const causeErased = "its result was erased"

// reply tells a waiting caller of an outcome that will not change by itself. It
// is a plain publish: a caller that misses it asks again.
func (w *Worker) reply(t *task.Arrival, r task.Result) {
	to := telemetry.Header(t.Message.Header, message.HeaderReplyTo)
	goesOn := r.Outcome == task.Parked && (r.State == schema.Retrying || r.State == schema.Waiting)
	if to == "" || goesOn {
		return
	}
	allowed := subject.Check(to) == nil && broker.IsInbox(w.cfg.JetStream.Conn(), to)
	if w.cfg.AllowReply != nil && subject.Check(to) == nil {
		allowed = false
		_ = w.engine.Contain(func() error { allowed = w.cfg.AllowReply(to); return nil }) // A panic is logged, and allows nothing.
	}
	if !allowed {
		w.engine.Logger.Warn("semel: a reply subject is not allowed; see Config.AllowReply", "key", t.Identity.Key, "subject", text.Clip(to, 100))
		return
	}
	msg := nats.NewMsg(to)
	switch r.Outcome {
	case task.Conflict:
		msg.Header.Set(headerOutcome, string(schema.Conflict))
	case task.Parked:
		msg.Header.Set(headerOutcome, string(r.State))
		msg.Header.Set(headerReason, string(r.Reason))
		if r.Err != nil {
			msg.Header.Set(headerError, text.Clip(r.Err.Error(), 512))
		}
	default:
		msg.Header.Set(headerOutcome, string(r.Ending))
		if r.Outcome == task.Duplicate {
			msg.Header.Set(headerReplayed, "true")
		}
		msg.Data = r.Value
		if r.Erased() {
			msg.Data = nil
			msg.Header.Set(headerError, causeErased)
		}
		if msg.Size() > w.relay.MaxPayload() {
			msg.Data = nil
			msg.Header.Set(headerError, "the result is larger than the server's max_payload")
		}
	}
	if err := w.cfg.JetStream.Conn().PublishMsg(msg); err != nil {
		w.engine.Logger.Warn("semel: a reply was not sent", "key", t.Identity.Key, "error", err)
	}
}
