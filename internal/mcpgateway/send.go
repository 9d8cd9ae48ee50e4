package mcpgateway

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/mcpmeta"
	"github.com/semel/semel/internal/pace"
	"github.com/semel/semel/internal/rpc"
	"github.com/semel/semel/internal/store"
)

// recordFor is how long an outcome is kept in memory while Postgres is away.
const recordFor = 5 * time.Minute

// send makes a call whose intent is committed, records how it ended and answers
// the client. started is a time before the intent.
func (g *gateway) send(ctx context.Context, c *call, r *store.Effect, started time.Time) {
	land := g.takeOff(ctx, c, r.ID)
	defer land()
	stopWatching := context.AfterFunc(ctx, func() { g.endRequest(ctx, c, store.RequestLeft) })

	reply, err := c.attempt(ctx, r.ID, started)
	change, reply := outcome(c, r, reply, err)
	g.telemetry.CountEffect(ctx, g.name, change.To)
	if change.To == store.EffectUnknown {
		g.Logger.Warn("semel: a call's outcome is unknown, and equal calls are held until it is resolved",
			"tool", r.Label, "reference", r.ID, "error", change.Error)
	}
	record := func(ctx context.Context) error {
		err := g.store.ChangeEffects(ctx, []*store.Change{&change})
		return err
	}
	once, cancel := bounded(ctx)
	recorded := record(once) == nil
	cancel()
	stopWatching() // A client may go as soon as it has its answer, which is not leaving.

	// The client gets its answer even if Postgres is away. The intent keeps a repeat from being sent.
	state := store.RequestRefused
	if change.To == store.EffectDone {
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
func (c *call) attempt(ctx context.Context, reference store.ID, started time.Time) (object, error) {
	if time.Since(started) > c.rule.timeout || time.Since(started.Round(0)) > c.rule.timeout {
		return nil, semel.Definite(errors.New("the timeout passed before the call was made"))
	}
	late := fmt.Errorf("the server did not answer within %s", c.rule.timeout)
	ctx, cancel := context.WithDeadlineCause(context.WithoutCancel(ctx), started.Add(c.rule.timeout), late)
	defer cancel()
	return c.forward(ctx, c.outgoing(reference))
}

// outcome is what the ledger and the client are told of a call that has ended.
func outcome(c *call, r *store.Effect, reply object, err error) (store.Change, object) {
	change := store.Change{ID: r.ID, Attempt: r.Attempt + 1, From: []string{string(store.EffectCalling), string(store.EffectUnknown)}}
	code := rpc.Code(reply.child("result").child("_meta").text(mcpmeta.Problem))
	guardSaid := fmt.Sprintf("the server's guard answered %q", code)
	switch class, _ := semel.Classify(err); {
	case class == semel.ClassDefinite:
		change.To, change.Error, reply = store.EffectFailed, err.Error(), notSent(err)
	case err != nil:
		change.To, change.Error, reply = store.EffectUnknown, err.Error(), outcomeUnknown(c, r.ID, err.Error())
	case needsInput(reply.child("result")):
		change.To, change.Error = store.EffectFailed, "the tool asked for more input"
	case mcpmeta.NotRun(reply.errorCode()):
		change.To, change.Error = store.EffectFailed, fmt.Sprintf("the server refused it with error %d", reply.errorCode())
	case code == rpc.CodeNoScope, code == rpc.CodeNotSent:
		change.To, change.Error = store.EffectFailed, guardSaid
	case leavesDoubt(code) && c.forwardsKey(): // The guard will know a resend by its key.
		change.To, change.Error = store.EffectFailed, guardSaid
	case leavesDoubt(code):
		change.To, change.Error, reply = store.EffectUnknown, guardSaid, outcomeUnknown(c, r.ID, guardSaid)
	default:
		// An answer counts even if a person has said absent meanwhile.
		change.To, change.Output, change.From = store.EffectDone, stored(reply), append(change.From, string(store.EffectFailed))
	}
	return change, reply
}

// leavesDoubt reports whether a problem, from an upstream that has mcptool's
// middleware or is a gateway itself, says that the call has no answer yet.
func leavesDoubt(code rpc.Code) bool {
	return code == rpc.CodeHeld || code == rpc.CodeRunning || code == rpc.CodeUnavailable || code == rpc.CodeFailed
}

func needsInput(result object) bool { return result.text("resultType") == "input_required" }

// takeOff lists the call as this copy's, and renews its lease until land is called.
func (g *gateway) takeOff(ctx context.Context, c *call, effect store.ID) (land func()) {
	landed, lease := make(chan struct{}), cmp.Or(g.Lease, DefaultLease)
	g.mu.Lock()
	g.flights[effect] = landed
	g.mu.Unlock()

	go func() {
		tick := time.NewTicker(lease / 4)
		defer tick.Stop()
		for {
			select {
			case <-landed:
				return
			case <-tick.C:
			}
			ctx, cancel := bounded(ctx)
			_ = g.store.RenewToolCall(ctx, effect, c.request.ID, lease) // If it lapses, repeats are held until the answer comes.
			cancel()
		}
	}()
	return sync.OnceFunc(func() {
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
	if d.action != send || d.record == nil || store.NotCommitted(cause) {
		return
	}
	g.insist(ctx, func(ctx context.Context) error {
		back := store.Change{ID: d.record.ID, Token: c.request.ID, To: store.EffectFailed, Error: "not called: " + cause.Error()}
		err := g.store.ChangeEffects(ctx, []*store.Change{&back})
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
		if store.Misconfigured(err) || !pause.Wait(ctx) {
			g.Logger.Error("semel: a call's ending could not be recorded, so an equal call will be held or replayed", "error", err)
			return
		}
	}
}
