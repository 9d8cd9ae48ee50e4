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

// deliveryFor is how long it is remembered that an answer was delivered, while Postgres is away.
const deliveryFor = 5 * time.Minute

// serve answers a call of a tool that writes. The end of its client ends a
// wait, but never a call to the upstream.
func (g *gateway) serve(c *call) {
	defer g.release(c)
	g.count(c.client, g.answerWrite(c.client, c))
}

func (g *gateway) answerWrite(ctx context.Context, c *call) handling {
	if c.tool == "" {
		c.tell(protocolError(nil, jsonrpc.CodeInvalidParams, "the call names no tool"))
		return handledInvalid
	}
	if err := g.identify(c); err != nil {
		c.tell(invalid(err))
		return handledInvalid
	}
	if err := g.checkRule(ctx, c); err != nil {
		c.tell(misconfigured(err))
		return handledInvalid
	}
	if err := g.reach(ctx, c); err != nil {
		c.tell(g.unavailable(c, err))
		return handledUnavailable
	}
	g.upkeep(context.WithoutCancel(ctx))

	pause := pace.NewBackoff(2*time.Millisecond, 200*time.Millisecond)
	lookedUp := map[pg.ID]bool{}
	for {
		d, err := g.step(ctx, c)
		switch {
		case errors.Is(err, errChanged):
			continue
		case err != nil:
			return handledUnavailable
		case d.action != await: // It may yet be sent, and later messages must not overtake it.
			c.turn.leave()
		}
		switch r := d.record; d.action {
		case attach, await:
			if g.wait(ctx, r, pause) {
				continue
			}
			c.tell(stoppedWaiting())
			g.end(ctx, c, left)
		case share, replay:
			return g.replay(ctx, c, d)
		case inDoubt:
			// Under another caller's credentials, a lookup would not see the call.
			if isOwn(r) && !lookedUp[r.ID] && g.lookUp(ctx, c, r) {
				// A new key does not name the record, so the next step would send the call.
				if done(r) && c.key != "" && c.key != r.Key {
					return g.replay(ctx, c, decision{replay, r})
				}
				lookedUp[r.ID] = true
				continue
			}
			g.refuse(ctx, c, stillUnknown(c, r))
		case hold, held:
			g.refuse(ctx, c, awaitsApproval(r.ID))
		case rejected:
			g.refuse(ctx, c, wasRejected())
		case conflict:
			g.refuse(ctx, c, keyReused())
		case keyTaken:
			g.refuse(ctx, c, keyOfAnother(c, r))
		case answerOwed:
			g.refuse(ctx, c, answerOfAnother(c, r))
		case renamed:
			g.refuse(ctx, c, underAnotherName(r))
		case stopped:
			g.refuse(ctx, c, g.stoppedByLoss(c))
		}
		return handlingOf[d.action]
	}
}

var errChanged = errors.New("the record has changed")

// step decides what the request does next, and if that is to be sent, has the
// journal see it through. After any error but errChanged the client has been told.
func (g *gateway) step(ctx context.Context, c *call) (d decision, err error) {
	f := g.newFlight(ctx, c)
	state, err := g.journal.Send(ctx, journal.Admission{
		Timeout: c.rule.timeout, Lease: cmp.Or(g.Lease, DefaultLease), Call: f.send,
		Admit: func(intent *journal.Intent) (err error) {
			d, err = g.admit(ctx, c, intent)
			if err != nil && !errors.Is(err, errChanged) {
				g.outage.Store(&outage{time.Now(), err})
				g.refuse(ctx, c, g.unavailable(c, err)) // Taking the intent back may be slow.
			}
			return err
		},
	})
	if state == "" {
		return d, err
	}
	f.land(state, err)
	return d, nil
}

// admit decides under a lock, and commits what it has decided. So of two equal
// requests that arrive together, the second sees what the first has done.
func (g *gateway) admit(ctx context.Context, c *call, intent *journal.Intent) (d decision, err error) {
	defer g.work(c)()
	ctx, cancel := bounded(ctx)
	defer cancel()
	var records []*record
	likeness, db := g.likeness(c.scope, c), g.journal.DB
	b := db.OwnBatch(roundTrip)
	b.Lock(likeness.String())
	g.readRecords(b, c, &records)
	var losses journal.LossRecord
	journal.ReadLossRecord(b, &losses)
	tx, err := db.Begin(ctx, b)
	if err != nil {
		return d, err
	}
	defer tx.End(ctx)

	d, b = g.decide(c, records), db.NewBatch()
	if d.action == send && losses.Alarmed {
		d = decision{action: stopped}
	}
	var joins pg.ID
	switch r := d.record; d.action {
	case send, hold:
		// With no window, guard_until is the time of sending, and orders a likeness's calls.
		intent.Record, intent.Likeness, intent.Hold = g.recordFor(c, d), likeness, d.action == hold
		intent.Resembles = intent.Record.Resembles
		journal.QueueIntents(b, 0, []*journal.Intent{intent})
		describe(b, c, intent)
		if d.action == send {
			joins = intent.Record.ID
			join(b, c, joins, intent.Token)
		}
	case attach, share, replay, inDoubt:
		underNewKey := d.action == inDoubt && c.key != ""
		if isOwn(r) && r.ID != c.joined && !underNewKey {
			joins = r.ID
			join(b, c, joins, pg.ID{})
		}
	}
	if err := tx.Commit(ctx, b); err != nil {
		return d, err
	}
	if intent.Record != nil && intent.State == "" {
		intent.Record = nil
		return d, errChanged
	}
	if intent.Record != nil {
		intent.Record.Input = nil // It is a copy of the arguments, for which there is no room while the call runs.
	}
	c.joined = cmp.Or(joins, c.joined)
	if d.action == hold {
		d.record = &record{Effect: *intent.Record}
		g.Logger.Warn("semel: a repeated call is held; approve or reject it", "tool", d.record.Label, "reference", d.record.ID)
	}
	return d, nil
}

// wait returns when it is worth looking again, or false if the client has gone.
// Only a call in another copy has to be polled for.
func (g *gateway) wait(ctx context.Context, r *record, pause *pace.Backoff) bool {
	g.mu.Lock()
	f := g.flights[r.ID]
	g.mu.Unlock()
	if f == nil {
		return pause.Wait(ctx)
	}
	select {
	case <-f.landed:
		return true
	case <-ctx.Done():
		return false
	}
}

// replay gives the client a stored answer.
func (g *gateway) replay(ctx context.Context, c *call, d decision) handling {
	room := g.newRoom()
	defer room.release()
	if err := g.load(ctx, d.record, room); err != nil {
		g.refuse(ctx, c, g.unavailable(c, err))
		return handledUnavailable
	}
	response, usable := storedResponse(d.record.Output, func() string { return g.catalog.facts(ctx, c, c.tool).outputSchema.Value() })
	state := c.deliver(c.response(replayed(response, d.action == replay)))
	if !usable {
		state = refused // A model may well call again after an error, and must get the same.
	}
	g.end(ctx, c, state)
	return handlingOf[d.action]
}

// load reads a record's input and output, once there is room for them.
func (g *gateway) load(ctx context.Context, r *record, room *room) error {
	if err := room.take(ctx, r.size); err != nil {
		return err
	}
	ctx, cancel := bounded(ctx)
	defer cancel()
	return readValues(ctx, g.journal.DB, r)
}

// refuse gives the client an error in place of an answer.
func (g *gateway) refuse(ctx context.Context, c *call, problem object) {
	c.tell(problem)
	g.end(ctx, c, refused)
}

// end records how a request has ended. One that is left waiting counts as not
// answered, so only an answer is worth insisting on.
func (g *gateway) end(ctx context.Context, c *call, state delivery) {
	if c.joined.IsZero() {
		return
	}
	insisting, giveUp := context.WithTimeout(context.WithoutCancel(ctx), deliveryFor)
	defer giveUp()
	for pause := pace.NewBackoff(20*time.Millisecond, 250*time.Millisecond); ; {
		once, cancel := bounded(ctx)
		err := endRequest(once, g.journal.DB, c.id, state)
		cancel()
		if err == nil || state != answered {
			return
		}
		if pg.Misconfigured(err) || !pause.Wait(insisting) {
			g.Logger.Error("semel: an answer could not be recorded as delivered, so an equal call will get it again", "error", err)
			return
		}
	}
}
