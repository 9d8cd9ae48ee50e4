package gateway

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/modelcontextprotocol/go-sdk/jsonrpc"

	"github.com/semel/semel/internal/journal"
	"github.com/semel/semel/internal/kit/pace"
	"github.com/semel/semel/internal/pg"
)

// serve answers a call of a tool that writes. ctx ends when the client has
// gone. That ends a wait, but never a call to the upstream.
func (g *gateway) serve(ctx context.Context, c *call) { g.count(ctx, g.answerWrite(ctx, c)) }

func (g *gateway) answerWrite(ctx context.Context, c *call) handling {
	g.track(c)
	defer g.release(c)
	if g.overloaded() {
		c.reply(tooBusy())
		return handledUnavailable
	}
	if c.tool == "" {
		c.reply(protocolError(nil, jsonrpc.CodeInvalidParams, "the call names no tool"))
		return handledInvalid
	}
	if err := g.identify(c); err != nil {
		c.reply(invalid(err))
		return handledInvalid
	}
	if err := g.migrate(ctx); err != nil {
		c.reply(g.unavailable(c, err))
		return handledUnavailable
	}
	g.upkeep(context.WithoutCancel(ctx))

	pause := pace.NewBackoff(2*time.Millisecond, 200*time.Millisecond)
	lookedUp := map[pg.ID]bool{}
	for {
		started := time.Now()
		d, err := g.step(ctx, c)
		switch {
		case errors.Is(err, errChanged):
			continue
		case err != nil:
			g.refuse(ctx, c, g.unavailable(c, err))
			g.withdraw(ctx, c, d, err)
			return handledUnavailable
		}
		switch d.action {
		case send:
			g.send(ctx, c, d.record, started)
		case attach, await:
			if g.wait(ctx, d, pause) {
				continue
			}
			g.endRequest(ctx, c, RequestLeft)
		case share, replay:
			g.endRequest(ctx, c, c.deliver(replayed(d.record, d.action == replay)))
		case inDoubt:
			if !lookedUp[d.record.ID] && g.lookUp(ctx, c, d.record) {
				// A new key does not name the record, so the next step would send the call.
				if d.record.State == journal.EffectDone && c.key != "" && c.key != d.record.Key {
					g.endRequest(ctx, c, c.deliver(replayed(d.record, true)))
					return handledReplayed
				}
				lookedUp[d.record.ID] = true
				continue
			}
			g.refuse(ctx, c, outcomeUnknown(c, d.record.ID, d.record.Error))
		case hold, held:
			g.refuse(ctx, c, awaitsApproval(d.record))
		case rejected:
			g.refuse(ctx, c, wasRejected())
		case conflict:
			g.refuse(ctx, c, keyReused())
		}
		return handlingOf[d.action]
	}
}

var errChanged = errors.New("the record has changed")

// step decides what the request does next, and commits that.
func (g *gateway) step(ctx context.Context, c *call) (d decision, err error) {
	ctx, cancel := bounded(ctx)
	defer cancel()
	fresh, named := g.newRecord(c), c.joined
	if c.key != "" {
		named = fresh.ID
	}
	var step ToolStep
	written, err := stepTool(ctx, g.db, c.request, named, c.likeness, func(h *ToolHistory) ToolStep {
		d = decide(c, h, fresh)
		step = g.stepFor(c, d)
		return step
	})
	switch {
	case err != nil:
		return d, err
	case !written:
		return d, errChanged
	case step.Record != nil && step.To != journal.EffectHeld:
		c.joined = step.Record.ID
	}
	if d.action == hold {
		g.Logger.Warn("semel: a repeated call is held; approve or reject it", "tool", d.record.Label, "reference", d.record.ID)
	}
	return d, nil
}

func (g *gateway) stepFor(c *call, d decision) ToolStep {
	switch d.action {
	case send:
		return ToolStep{Record: d.record, To: journal.EffectCalling, Lease: cmp.Or(g.Lease, DefaultLease)}
	case hold:
		return ToolStep{Record: d.record, To: journal.EffectHeld}
	case attach, share, replay:
		if d.record.ID != c.joined {
			return ToolStep{Record: d.record}
		}
	case inDoubt:
		if c.key == "" && d.record.ID != c.joined {
			return ToolStep{Record: d.record}
		}
	}
	return ToolStep{}
}

// wait returns when it is worth looking again, or false if the client has gone.
// Only a call in another copy has to be polled for.
func (g *gateway) wait(ctx context.Context, d decision, pause *pace.Backoff) bool {
	var landed chan struct{}
	if d.record != nil {
		g.mu.Lock()
		landed = g.flights[d.record.ID]
		g.mu.Unlock()
	}
	if landed == nil {
		return pause.Wait(ctx)
	}
	select {
	case <-landed:
		return true
	case <-ctx.Done():
		return false
	}
}

// reply writes a response under the request's id.
func (c *call) reply(response object) bool {
	if result := response.child("result"); c.sessionless() && result != nil && !result.has("resultType") {
		response = response.with("result", encode(result.with("resultType", encode("complete"))))
	}
	c.replied.Store(true)
	return c.answer(response.with("id", c.message["id"]))
}

// deliver gives the client a call's answer, and says whether it got there.
func (c *call) deliver(response object) RequestState {
	if c.reply(response) && !c.cancelled.Load() {
		return RequestAnswered
	}
	return RequestLeft
}

// refuse gives the client an error in place of an answer.
func (g *gateway) refuse(ctx context.Context, c *call, problem object) {
	c.reply(problem)
	g.endRequest(ctx, c, RequestRefused)
}

func (g *gateway) endRequest(ctx context.Context, c *call, state RequestState) {
	if c.joined.IsZero() {
		return
	}
	end := func(ctx context.Context) error { return endToolRequest(ctx, g.db, c.request.ID, state) }
	// A request that is left waiting counts as not answered, so only an answer is worth insisting on.
	if state == RequestAnswered {
		g.insist(ctx, end)
		return
	}
	ctx, cancel := bounded(ctx)
	defer cancel()
	_ = end(ctx)
}
