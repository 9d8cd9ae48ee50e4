package store

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"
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
	ID, Caller ID
	// Handle is what a client's cancellation names.
	Handle ID
}

// ToolCallerID identifies one principal at one upstream.
func ToolCallerID(upstream, scope string) ID { return hashID("semel/tool-caller/v1", upstream, scope) }

// ToolHandle identifies a request by the id that its client gave it.
func ToolHandle(caller ID, session, request string) ID {
	return hashID("semel/tool-handle/v1", caller.String(), session, request)
}

// ToolHistory is what the ledger has of the calls that equal a new one. A call
// that does not exist is nil.
type ToolHistory struct {
	// Named is the record that was asked for by its id.
	Named *Effect
	// Open is those that are calling, unknown or held.
	Open []*Effect
	// Last is the one that was sent or held last, and Done the last that is done.
	Last, Done *Effect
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
	Record *Effect
	// To is EffectCalling to commit an intent, EffectHeld to hold the call as a
	// look-alike of Record.Resembles, or empty to leave the record as it is.
	To EffectState
	// Lease is how long an intent counts as running, unless it is renewed.
	Lease time.Duration
}

// StepTool shows decide the calls with a likeness, and commits its step. Of two
// equal requests that arrive together, the second sees what the first has done.
// It reports false if the record has changed meanwhile.
func (s *Store) StepTool(ctx context.Context, r ToolRequest, named, likeness ID, decide func(*ToolHistory) ToolStep) (bool, error) {
	var history ToolHistory
	var byID, last, done []*Effect
	b := s.own(5 * time.Second)
	b.lock(likeness.String())
	b.effects(&byID, `id = $1::uuid`, named.arg())
	// Few records are open, while one likeness may have thousands that are done.
	b.effects(&history.Open, `id = ANY (ARRAY(SELECT id FROM (SELECT id, likeness FROM {schema}.effects
		WHERE state IN ('calling', 'unknown', 'held') OFFSET 0) o WHERE likeness = $1::uuid))`, likeness.arg())
	b.effects(&last, `likeness = $1::uuid ORDER BY guard_until DESC LIMIT 1`, likeness.arg())
	b.effects(&done, lastDone, likeness.arg())
	b.delivery(r.Caller, likeness, &history)
	tx, err := s.Begin(ctx, b)
	if err != nil {
		return false, err
	}
	defer tx.End(ctx)
	history.Named, history.Last, history.Done = firstEffect(byID), firstEffect(last), firstEffect(done)

	step := decide(&history)
	b = s.NewBatch()
	// With no window, guard_until is the time of sending, and orders a likeness's calls.
	intent := &Intent{Record: step.Record, Token: r.ID, Timeout: step.Lease, Likeness: likeness, Hold: step.To == EffectHeld}
	if step.To != "" {
		intent.Resembles = step.Record.Resembles
		b.intend(0, []*Intent{intent})
	}
	if step.To != "" && !step.Record.Token.IsZero() {
		b.queue(`UPDATE {schema}.effects SET input = $3::bytea WHERE id = $1::uuid AND token = $2::uuid`,
			step.Record.ID.arg(), r.ID.arg(), step.Record.Input)
	}
	if step.Record != nil && step.To != EffectHeld {
		b.queue(`INSERT INTO {schema}.tool_requests (id, effect, caller, handle, sent, state)
			SELECT $1::uuid, id, $3::uuid, $4::uuid, $5::boolean, 'waiting' FROM {schema}.effects
			WHERE id = $2::uuid AND (token = $1::uuid OR NOT $5::boolean)
			ON CONFLICT (id) DO UPDATE SET effect = excluded.effect, sent = excluded.sent, at = excluded.at`,
			r.ID.arg(), step.Record.ID.arg(), r.Caller.arg(), r.Handle.arg(), step.To == EffectCalling)
	}
	err = tx.Commit(ctx, b)
	return intent.State == step.To, err
}

const lastDone = `likeness = $1::uuid AND state = 'done' ORDER BY guard_until DESC LIMIT 1`

// delivery reads what became of the answer of a likeness's last call. A write
// that was sent while the client still waited for that answer was made beside
// the call, not after it, and so is no sign that the caller has moved on.
func (b *Batch) delivery(caller, likeness ID, h *ToolHistory) {
	each(b.queue(`SELECT clock_timestamp() - e.updated_at, clock_timestamp() - greatest(e.updated_at, r.at), coalesce(r.state, 'refused'), EXISTS (
			SELECT FROM {schema}.tool_requests later, LATERAL (SELECT likeness, state FROM {schema}.effects WHERE id = later.effect OFFSET 0) other
			WHERE later.caller = $2::uuid AND later.sent
				AND later.at > least(e.updated_at, CASE WHEN r.state = 'left' THEN r.ended_at END)
				AND other.likeness <> $1::uuid AND other.state <> 'failed')
		FROM (SELECT id, updated_at FROM {schema}.effects WHERE `+lastDone+`) e
		LEFT JOIN LATERAL (SELECT at, state, ended_at FROM {schema}.tool_requests WHERE effect = e.id ORDER BY at DESC LIMIT 1) r ON true`,
		likeness.arg(), caller.arg()), func(rows pgx.Rows) error { return rows.Scan(&h.SinceDone, &h.SinceReady, &h.Delivery, &h.MovedOn) })
}

func firstEffect(records []*Effect) *Effect {
	if len(records) == 0 {
		return nil
	}
	return records[0]
}

// RenewToolCall keeps a call from counting as unknown for another lease.
func (s *Store) RenewToolCall(ctx context.Context, effect, token ID, lease time.Duration) error {
	return s.do(ctx, func(b *Batch) {
		b.queue(`UPDATE {schema}.effects SET deadline = clock_timestamp() + $3::interval WHERE id = $1::uuid AND token = $2::uuid`,
			effect.arg(), token.arg(), lease)
	})
}

// EndToolRequest records how a waiting request has ended. One that was answered
// may still turn out to have left, if the answer never reached its client.
func (s *Store) EndToolRequest(ctx context.Context, id ID, state RequestState) error {
	return s.do(ctx, func(b *Batch) {
		b.queue(`UPDATE {schema}.tool_requests SET state = $2::text, ended_at = least(ended_at, clock_timestamp())
			WHERE id = $1::uuid AND (state = 'waiting' OR state = 'answered' AND $2::text = 'left')`,
			id.arg(), string(state))
	})
}

// CancelToolRequest records that a client has stopped waiting, and reports
// whether there is such a request. One that was answered less than crossing ago
// counts too, since a client drops the answer to a request that it has cancelled.
func (s *Store) CancelToolRequest(ctx context.Context, handle ID, crossing time.Duration) (found bool, err error) {
	err = s.do(ctx, func(b *Batch) {
		b.queue(`UPDATE {schema}.tool_requests SET state = 'left', ended_at = least(ended_at, clock_timestamp())
			WHERE id = (SELECT id FROM {schema}.tool_requests WHERE handle = $1::uuid ORDER BY at DESC LIMIT 1)
				AND (state IN ('waiting', 'left') OR state = 'answered' AND ended_at > clock_timestamp() - $2::interval)`,
			handle.arg(), crossing).Exec(affected(&found))
	})
	return found, err
}
