package relay

import (
	"context"

	"github.com/semel/semel/internal/message"
	"github.com/semel/semel/internal/pg"
)

// unbundling gives a row of its own to each message of the bundles that a query selects.
// The rows keep their bundle's claim.
func unbundling(bundles string) string {
	return `WITH b AS (DELETE FROM {schema}.relay_bundles WHERE id = ANY (ARRAY(` + bundles + `)) RETURNING *)
		INSERT INTO {schema}.relay_outbox (id, seq, created_at, not_before, due_at, token, floor_created, floor_seq, floor_time,
			floor_stream, consumer, scope, key, hop, parent, subject, envelope, payload) OVERRIDING SYSTEM VALUE
		SELECT m.id, b.seq + m.ordinality, created_at, created_at, greatest(due_at, now()), token, floor_created, floor_seq, floor_time,
			floor_stream, consumer, scope, m.key, '', m.parent, m.subject, m.envelope, m.payload
		FROM b, unnest(b.messages) WITH ORDINALITY m`
}

var (
	// UnbundleHaving takes apart the bundles that have any of the messages in $1.
	UnbundleHaving = unbundling(`SELECT bundle FROM {schema}.relay_bundled WHERE id = ANY ($1::uuid[])`)
	unbundleByID   = unbundling(`SELECT unnest($1::uuid[])`)
	// unbundleLapsed is for the bundles of a worker that has died. $1 is a cursor's place.
	unbundleLapsed = unbundling(`SELECT id FROM {schema}.relay_bundles WHERE ` + pg.DueSince("$1") + ` ORDER BY due_at LIMIT 32 FOR UPDATE SKIP LOCKED`)
)

// sentBundle is a bundle whose messages are all in one stream, and verified.
type sentBundle struct {
	*message.Bundle
	sent []Sent // in the order of Messages
	// moved is the answer. It is false if the bundle had been taken apart.
	moved bool
}

// sortSent picks out the bundles that can be marked sent whole. The rest of the
// messages need rows, so it also returns the bundles that must be taken apart.
func sortSent(sent []Sent, unsent []Unsent) (whole []*sentBundle, rest []Sent, broken []pg.ID) {
	bundles, byRow := map[*message.Bundle]bool{}, make(map[*message.Outgoing]Sent, len(sent))
	for _, s := range sent {
		if s.Row.Bundle != nil {
			bundles[s.Row.Bundle], byRow[s.Row] = true, s
		} else {
			rest = append(rest, s)
		}
	}
	for _, u := range unsent {
		if u.Row.Bundle != nil {
			bundles[u.Row.Bundle] = true
		}
	}
	for bundle := range bundles {
		candidate, alike := &sentBundle{Bundle: bundle}, true
		for _, o := range bundle.Messages {
			s, isSent := byRow[o]
			if isSent {
				candidate.sent = append(candidate.sent, s)
			}
			alike = alike && isSent && !s.Unverified && s.Stream == candidate.sent[0].Stream
		}
		if alike {
			whole = append(whole, candidate)
		} else {
			rest, broken = append(rest, candidate.sent...), append(broken, bundle.ID())
		}
	}
	return whole, rest, broken
}

func unbundle(b *pg.Batch, bundles []pg.ID) {
	if len(bundles) > 0 {
		b.Queue(unbundleByID, pg.IDArgs(bundles))
	}
}

func markBundlesSent(b *pg.Batch, bundles []*sentBundle) {
	for _, bundle := range bundles {
		b.Queue(`WITH b AS (DELETE FROM {schema}.relay_bundles WHERE id = $1::uuid RETURNING *)
			INSERT INTO {schema}.relay_sent (id, seq, created_at, stream, stream_seq, unverified, consumer, scope, key, hop, parent,
				subject, envelope, payload)
			SELECT m.id, b.seq + m.ordinality, b.created_at, $2::text, ($3::bigint[])[m.ordinality], false, b.consumer, b.scope, m.key, '', m.parent,
				m.subject, m.envelope, m.payload
			FROM b, unnest(b.messages) WITH ORDINALITY m`,
			bundle.ID().Arg(), bundle.sent[0].Stream, pg.ColumnOf(bundle.sent, func(s Sent) int64 { return int64(s.Sequence) })).Exec(pg.Affected(&bundle.moved))
	}
}

// markTakenApartSent follows markBundlesSent, for the bundles that it did not find.
func markTakenApartSent(ctx context.Context, db *pg.DB, bundles []*sentBundle) (doubted int, err error) {
	var sent []Sent
	for _, bundle := range bundles {
		if !bundle.moved {
			sent = append(sent, bundle.sent...)
		}
	}
	if len(sent) == 0 {
		return 0, nil
	}
	err = db.Do(ctx, func(b *pg.Batch) { queueSent(b, sent, &doubted) })
	return doubted, err
}
