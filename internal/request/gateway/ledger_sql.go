package gateway

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/internal/journal"
	"github.com/semel/semel/internal/pg"
)

// RequestState is what has become of a client's request for a tool.
type RequestState string

// The states of a request.
const (
	RequestWaiting  RequestState = "waiting"  // or its gateway has died
	RequestAnswered RequestState = "answered" // the call's answer was written to its client
	RequestLeft     RequestState = "left"     // its client cancelled or hung up
	RequestRefused  RequestState = "refused"  // its client was told that the call has no answer
)

// ToolRequest is a row of tool_requests.
type ToolRequest struct {
	ID, Caller pg.ID
	// Handle is what a client's cancellation names.
	Handle pg.ID
}

// toolCallerID identifies one principal at one upstream.
func toolCallerID(upstream, scope string) pg.ID {
	return pg.HashID("semel/tool-caller/v1", upstream, scope)
}

// toolHandle identifies a request by the id that its client gave it.
func toolHandle(caller pg.ID, session, request string) pg.ID {
	return pg.HashID("semel/tool-handle/v1", caller.String(), session, request)
}

// ToolHistory is what the ledger has of the calls that equal a new one. A call
// that does not exist is nil.
type ToolHistory struct {
	// Named is the record that was asked for by its id.
	Named *journal.Effect
	// Open is those that are calling, unknown or held.
	Open []*journal.Effect
	// Last is the one that was sent or held last, and Done the last that is done.
	Last, Done *journal.Effect
	// SinceDone is the time since Done got its answer.
	SinceDone time.Duration
	// Delivery is the state of the last request for Done.
	Delivery RequestState
	// SinceReady is how long that request has had the answer to deliver.
	SinceReady time.Duration
	// MovedOn is set if the caller has sent another write since that request ended.
	MovedOn bool
}

// ToolStep is what a request does about the calls that equal it. The zero value
// writes nothing.
type ToolStep struct {
	// Record is the call that the request joins or makes.
	Record *journal.Effect
	// To is EffectCalling to commit an intent, EffectHeld to hold the call as a
	// look-alike of Record.Resembles, or empty to leave the record as it is.
	To journal.EffectState
	// Lease is how long an intent counts as running, unless it is renewed.
	Lease time.Duration
}

// stepTool shows decide the calls with a likeness, and commits its step. Of two
// equal requests that arrive together, the second sees what the first has done.
// It reports false if the record has changed meanwhile.
func stepTool(ctx context.Context, db *pg.DB, r ToolRequest, named, likeness pg.ID, decide func(*ToolHistory) ToolStep) (bool, error) {
	var history ToolHistory
	var byID, last, done []*journal.Effect
	b := db.OwnBatch(5 * time.Second)
	b.Lock(likeness.String())
	journal.ReadEffects(b, &byID, `id = $1::uuid`, named.Arg())
	// Few records are open, while one likeness may have thousands that are done.
	journal.ReadEffects(b, &history.Open, `id = ANY (ARRAY(SELECT id FROM (SELECT id, likeness FROM {schema}.journal_effects
		WHERE state IN ('calling', 'unknown', 'held') OFFSET 0) o WHERE likeness = $1::uuid))`, likeness.Arg())
	journal.ReadEffects(b, &last, `likeness = $1::uuid ORDER BY guard_until DESC LIMIT 1`, likeness.Arg())
	journal.ReadEffects(b, &done, lastDone, likeness.Arg())
	readDelivery(b, r.Caller, likeness, &history)
	tx, err := db.Begin(ctx, b)
	if err != nil {
		return false, err
	}
	defer tx.End(ctx)
	history.Named, history.Last, history.Done = firstEffect(byID), firstEffect(last), firstEffect(done)

	step := decide(&history)
	b = db.NewBatch()
	// With no window, guard_until is the time of sending, and orders a likeness's calls.
	intent := &journal.Intent{Record: step.Record, Token: r.ID, Timeout: step.Lease, Likeness: likeness, Hold: step.To == journal.EffectHeld}
	if step.To != "" {
		intent.Resembles = step.Record.Resembles
		journal.QueueIntents(b, 0, []*journal.Intent{intent})
	}
	if step.To != "" && !step.Record.Token.IsZero() {
		b.Queue(`UPDATE {schema}.journal_effects SET input = $3::bytea WHERE id = $1::uuid AND token = $2::uuid`,
			step.Record.ID.Arg(), r.ID.Arg(), step.Record.Input)
	}
	if step.Record != nil && step.To != journal.EffectHeld {
		b.Queue(`INSERT INTO {schema}.gateway_requests (id, effect, caller, handle, sent, state)
			SELECT $1::uuid, id, $3::uuid, $4::uuid, $5::boolean, 'waiting' FROM {schema}.journal_effects
			WHERE id = $2::uuid AND (token = $1::uuid OR NOT $5::boolean)
			ON CONFLICT (id) DO UPDATE SET effect = excluded.effect, sent = excluded.sent, at = excluded.at`,
			r.ID.Arg(), step.Record.ID.Arg(), r.Caller.Arg(), r.Handle.Arg(), step.To == journal.EffectCalling)
	}
	err = tx.Commit(ctx, b)
	return intent.State == step.To, err
}

const lastDone = `likeness = $1::uuid AND state = 'done' ORDER BY guard_until DESC LIMIT 1`

// readDelivery reads what became of the answer of a likeness's last call. A write
// that was sent while the client still waited for that answer was made beside
// the call, not after it, and so is no sign that the caller has moved on.
func readDelivery(b *pg.Batch, caller, likeness pg.ID, h *ToolHistory) {
	pg.Each(b.Queue(`SELECT clock_timestamp() - e.updated_at, clock_timestamp() - greatest(e.updated_at, r.at), coalesce(r.state, 'refused'), EXISTS (
			SELECT FROM {schema}.gateway_requests later, LATERAL (SELECT likeness, state FROM {schema}.journal_effects WHERE id = later.effect OFFSET 0) other
			WHERE later.caller = $2::uuid AND later.sent
				AND later.at > least(e.updated_at, CASE WHEN r.state = 'left' THEN r.ended_at END)
				AND other.likeness <> $1::uuid AND other.state <> 'failed')
		FROM (SELECT id, updated_at FROM {schema}.journal_effects WHERE `+lastDone+`) e
		LEFT JOIN LATERAL (SELECT at, state, ended_at FROM {schema}.gateway_requests WHERE effect = e.id ORDER BY at DESC LIMIT 1) r ON true`,
		likeness.Arg(), caller.Arg()), func(rows pgx.Rows) error { return rows.Scan(&h.SinceDone, &h.SinceReady, &h.Delivery, &h.MovedOn) })
}

func firstEffect(records []*journal.Effect) *journal.Effect {
	if len(records) == 0 {
		return nil
	}
	return records[0]
}

// renewToolCall keeps a call from counting as unknown for another lease.
func renewToolCall(ctx context.Context, db *pg.DB, effect, token pg.ID, lease time.Duration) error {
	return db.Do(ctx, func(b *pg.Batch) {
		b.Queue(`UPDATE {schema}.journal_effects SET deadline = clock_timestamp() + $3::interval WHERE id = $1::uuid AND token = $2::uuid`,
			effect.Arg(), token.Arg(), lease)
	})
}

// endToolRequest records how a waiting request has ended. One that was answered
// may still turn out to have left, if the answer never reached its client.
func endToolRequest(ctx context.Context, db *pg.DB, id pg.ID, state RequestState) error {
	return db.Do(ctx, func(b *pg.Batch) {
		b.Queue(`UPDATE {schema}.gateway_requests SET state = $2::text, ended_at = least(ended_at, clock_timestamp())
			WHERE id = $1::uuid AND (state = 'waiting' OR state = 'answered' AND $2::text = 'left')`,
			id.Arg(), string(state))
	})
}

// cancelToolRequest records that a client has stopped waiting, and reports
// whether there is such a request. One that was answered less than crossing ago
// counts too, since a client drops the answer to a request that it has cancelled.
func cancelToolRequest(ctx context.Context, db *pg.DB, handle pg.ID, crossing time.Duration) (found bool, err error) {
	err = db.Do(ctx, func(b *pg.Batch) {
		b.Queue(`UPDATE {schema}.gateway_requests SET state = 'left', ended_at = least(ended_at, clock_timestamp())
			WHERE id = (SELECT id FROM {schema}.gateway_requests WHERE handle = $1::uuid ORDER BY at DESC LIMIT 1)
				AND (state IN ('waiting', 'left') OR state = 'answered' AND ended_at > clock_timestamp() - $2::interval)`,
			handle.Arg(), crossing).Exec(pg.Affected(&found))
	})
	return found, err
}
