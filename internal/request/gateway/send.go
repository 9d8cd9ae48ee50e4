package gateway

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/journal"
	"github.com/semel/semel/internal/kit/pace"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/request"
	"github.com/semel/semel/internal/request/mcpmeta"
)

// recordFor is how long an outcome is kept in memory while Postgres is away.
const recordFor = 5 * time.Minute

// send makes a call whose intent is committed, records how it ended and answers
// the client. started is a time before the intent.
func (g *gateway) send(ctx context.Context, c *call, r *journal.Effect, started time.Time) {
	land := g.takeOff(ctx, c, r.ID)
	defer land()
	stopWatching := context.AfterFunc(ctx, func() { g.endRequest(ctx, c, RequestLeft) })

	reply, err := c.attempt(ctx, r.ID, started)
	change, reply := outcome(c, r, reply, err)
	g.telemetry.CountEffect(ctx, g.name, string(change.To))
	if change.To == journal.EffectUnknown {
		g.Logger.Warn("semel: a call's outcome is unknown, and equal calls are held until it is resolved",
			"tool", r.Label, "reference", r.ID, "error", change.Error)
	}
	record := func(ctx context.Context) error {
		err := journal.ApplyChanges(ctx, g.db, []*journal.Change{&change})
		return err
	}
	once, cancel := bounded(ctx)
	recorded := record(once) == nil
	cancel()
	stopWatching() // A client may go as soon as it has its answer, which is not leaving.

	// The client gets its answer even if Postgres is away. The intent keeps a repeat from being sent.
	state := RequestRefused
	if change.To == journal.EffectDone {
		state = c.deliver(reply)
	} else {
		c.reply(reply)
	}
	if !recorded {
		g.insist(ctx, record)
	}
	land()
	g.endRequest(ctx, c, state)
}

// attempt counts the timeout from before the intent, so that a process which was
// frozen makes no call after a lookup may have been believed.
func (c *call) attempt(ctx context.Context, reference pg.ID, started time.Time) (object, error) {
	if time.Since(started) > c.rule.timeout || time.Since(started.Round(0)) > c.rule.timeout {
		return nil, semel.Definite(errors.New("the timeout passed before the call was made"))
	}
	late := fmt.Errorf("the server did not answer within %s", c.rule.timeout)
	ctx, cancel := context.WithDeadlineCause(context.WithoutCancel(ctx), started.Add(c.rule.timeout), late)
	defer cancel()
	return c.forward(ctx, c.outgoing(reference))
}

// outcome is what the ledger and the client are told of a call that has ended.
func outcome(c *call, r *journal.Effect, reply object, err error) (journal.Change, object) {
	change := journal.Change{ID: r.ID, Attempt: r.Attempt + 1, From: []string{string(journal.EffectCalling), string(journal.EffectUnknown)}}
	code := request.Code(reply.child("result").child("_meta").text(mcpmeta.Problem))
	guardSaid := fmt.Sprintf("the server's guard answered %q", code)
	switch class, _ := semel.Classify(err); {
	case class == semel.ClassDefinite:
		change.To, change.Error, reply = journal.EffectFailed, err.Error(), notSent(err)
	case err != nil:
		change.To, change.Error, reply = journal.EffectUnknown, err.Error(), outcomeUnknown(c, r.ID, err.Error())
	case needsInput(reply.child("result")):
		change.To, change.Error = journal.EffectFailed, "the tool asked for more input"
	case mcpmeta.NotRun(reply.errorCode()):
		change.To, change.Error = journal.EffectFailed, fmt.Sprintf("the server refused it with error %d", reply.errorCode())
	case code == request.CodeNoScope, code == request.CodeNotSent:
		change.To, change.Error = journal.EffectFailed, guardSaid
	case leavesDoubt(code) && c.forwardsKey(): // The guard will know a resend by its key.
		change.To, change.Error = journal.EffectFailed, guardSaid
	case leavesDoubt(code):
		change.To, change.Error, reply = journal.EffectUnknown, guardSaid, outcomeUnknown(c, r.ID, guardSaid)
	default:
		// An answer counts even if a person has said absent meanwhile.
		change.To, change.Output, change.From = journal.EffectDone, stored(reply), append(change.From, string(journal.EffectFailed))
	}
	return change, reply
}

// leavesDoubt reports whether a problem, from an upstream that has mcptool's
// middleware or is a gateway itself, says that the call has no answer yet.
func leavesDoubt(code request.Code) bool {
	return code == request.CodeHeld || code == request.CodeRunning || code == request.CodeUnavailable || code == request.CodeFailed
}

func needsInput(result object) bool { return result.text("resultType") == "input_required" }

// takeOff lists the call as this copy's, and renews its lease until land is called.
func (g *gateway) takeOff(ctx context.Context, c *call, effect pg.ID) (land func()) {
	landed, lease := make(chan struct{}), cmp.Or(g.Lease, DefaultLease)
	g.mu.Lock()
	g.flights[effect] = landed
	g.mu.Unlock()

	flying, stopRenewing := context.WithCancel(context.WithoutCancel(ctx))
	go pace.Every(flying, lease/4, func() {
		ctx, cancel := bounded(ctx)
		defer cancel()
		_ = renewToolCall(ctx, g.db, effect, c.request.ID, lease) // If it lapses, repeats are held until the answer comes.
	})
	return sync.OnceFunc(func() {
		stopRenewing()
		g.mu.Lock()
		defer g.mu.Unlock()
		if g.flights[effect] == landed {
			delete(g.flights, effect)
		}
		close(landed)
	})
}

// withdraw takes back an intent whose commit went unanswered, and which no call follows.
func (g *gateway) withdraw(ctx context.Context, c *call, d decision, cause error) {
	if d.action != send || d.record == nil || pg.NotCommitted(cause) {
		return
	}
	g.insist(ctx, func(ctx context.Context) error {
		back := journal.Change{ID: d.record.ID, Token: c.request.ID, To: journal.EffectFailed, Error: "not called: " + cause.Error()}
		err := journal.ApplyChanges(ctx, g.db, []*journal.Change{&back})
		return err
	})
}

// insist writes what only this process knows, through an outage.
func (g *gateway) insist(ctx context.Context, write func(context.Context) error) {
	ctx, giveUp := context.WithTimeout(context.WithoutCancel(ctx), recordFor)
	defer giveUp()
	for pause := pace.NewBackoff(20*time.Millisecond, 250*time.Millisecond); ; {
		once, cancel := bounded(ctx)
		err := write(once)
		cancel()
		if err == nil {
			return
		}
		if pg.Misconfigured(err) || !pause.Wait(ctx) {
			g.Logger.Error("semel: a call's ending could not be recorded, so an equal call will be held or replayed", "error", err)
			return
		}
	}
}
