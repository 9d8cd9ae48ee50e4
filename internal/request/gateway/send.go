package gateway

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/journal"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/request"
	"github.com/semel/semel/internal/request/mcpmeta"
)

// guardKnowsKey begins the error of a call that is unknown, but may be sent again under its key.
const guardKnowsKey = "the server's guard has its key"

// flight is the gateway's part in a call that the journal sends: it asks the
// upstream, and gives the client what that has said.
type flight struct {
	g      *gateway
	c      *call
	client context.Context

	reference pg.ID
	// landed is closed when the journal has the outcome.
	landed chan struct{}
	// answer gives the client its response, the first time that it is called.
	answer func() delivery
}

func (g *gateway) newFlight(client context.Context, c *call) *flight {
	late := func() delivery {
		c.tell(notSent(errors.New("the timeout passed before the call was made")))
		return refused
	}
	return &flight{g: g, c: c, client: client, landed: make(chan struct{}), answer: late}
}

func (f *flight) send(ctx context.Context, r *journal.Effect) ([]byte, error) {
	g, c := f.g, f.c
	f.reference = r.ID
	g.mu.Lock()
	g.flights[r.ID] = f
	g.mu.Unlock()

	stopWatching := context.AfterFunc(f.client, func() { g.end(ctx, c, left) })
	got, err := c.forward(ctx, c.outgoing(r.ID))
	stopWatching() // A client may go as soon as it has its answer, which is not leaving.
	shown, err := c.judge(ctx, r, got, err)
	f.answer = sync.OnceValue(func() delivery {
		defer got.release()
		got.turn.await(nil)
		if state := c.deliver(shown); err == nil {
			return state
		}
		return refused
	})
	// The client gets its answer even if Postgres is away. The intent keeps a repeat from being sent.
	go func() {
		select {
		case <-f.landed:
		case <-time.After(roundTrip):
			f.answer()
		}
	}()
	if err != nil {
		return nil, err
	}
	return stored(got.object), nil
}

// land ends the request, once the journal has recorded the outcome or has given that up.
func (f *flight) land(state journal.EffectState, unrecorded error) {
	g := f.g
	g.mu.Lock()
	if g.flights[f.reference] == f {
		delete(g.flights, f.reference)
	}
	g.mu.Unlock()
	close(f.landed)
	if state == journal.EffectUnknown || unrecorded != nil {
		g.Logger.Warn("semel: a call's outcome is unknown, and equal calls are held until it is resolved",
			"tool", f.c.label(), "reference", f.reference, "unrecorded", unrecorded)
	}
	g.end(f.client, f.c, f.answer())
}

// judge returns what the client is shown of a call, and the call's error as the journal reads it.
func (c *call) judge(ctx context.Context, r *journal.Effect, got reply, err error) (shown reply, _ error) {
	if errors.Is(err, context.DeadlineExceeded) && ctx.Err() != nil && !isDefinite(err) {
		err = fmt.Errorf("the server did not answer within %s", c.rule.timeout)
	}
	said := request.ToolReply{
		Status: got.status, Responded: got.object != nil, Code: got.errorCode(), NeedsInput: needsInput(got.child("result")),
		Problem: request.Code(got.child("result").child("_meta").text(mcpmeta.Problem)),
		RefusesAll: func() bool {
			ctx, cancel := context.WithTimeout(ctx, listTimeout)
			defer cancel()
			other, err := c.ask(ctx, methodList, c.alongside(object{}))
			return err == nil && other.status == got.status && other.errorCode() == got.errorCode()
		},
	}
	resend, outcome := r.State == journal.EffectUnknown, request.Unknown
	if err == nil {
		outcome, err = said.Outcome(), errors.New(said.String())
	}
	switch {
	case outcome == request.Done:
		return got, nil
	case outcome == request.NotRun && got.status/100 != 3:
		shown, err = got, semel.Definite(err) // The client needs it as it is, to sign in or to give more input.
	case outcome == request.NotRun:
		err = semel.Definite(redirected(got.status))
		shown = c.response(notSent(err))
	case isDefinite(err):
		shown = c.response(notSent(err))
	case said.Problem != "" && c.forwardsKey():
		shown, resend = got, true
	default:
		shown = c.response(outcomeUnknown(c, r.ID, withMessage(err.Error(), got.child("error"))))
	}
	if resend {
		err = semel.Unknown(fmt.Errorf("%s, and %w", guardKnowsKey, err))
	}
	return shown, err
}

func isDefinite(err error) bool {
	class, _ := semel.Classify(err)
	return class == semel.ClassDefinite
}

func needsInput(result object) bool { return result.text("resultType") == "input_required" }
