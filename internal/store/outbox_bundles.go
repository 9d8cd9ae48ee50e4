package store

import (
	"context"
	"time"
)

// leastBundled is the number of messages from which a bundle is less to write than their rows.
const leastBundled = 8

// Bundle is messages of one commit that are stored in one row, under the claim of
// an ordinary row, their carrier. The migration that makes outbox_bundles has the rules.
type Bundle struct {
	Carrier *Outgoing
	Others  []*Outgoing
}

// BundleUp sets Bundle on those of a commit's claimed messages that can share one.
func BundleUp(claimed []*Outgoing) {
	var alike []*Outgoing
	for _, o := range claimed {
		plain := o.Identity.Hop == "" && !o.MustBeHeard()
		if plain && (len(alike) == 0 || o.travelsWith(alike[0])) {
			alike = append(alike, o)
		}
	}
	if len(alike) < leastBundled {
		return
	}
	bundle := &Bundle{Carrier: alike[0], Others: alike[1:]}
	for _, o := range alike {
		o.Bundle = bundle
	}
}

func (o *Outgoing) travelsWith(carrier *Outgoing) bool {
	return o.Consumer == carrier.Consumer && o.Identity.Scope == carrier.Identity.Scope && o.SearchFrom == carrier.SearchFrom
}

// isBundled reports whether the message has no row of its own.
func (o *Outgoing) isBundled() bool { return o.Bundle != nil && o.Bundle.Carrier != o }

// enqueueBundle inserts a carrier and its bundle.
var enqueueBundle = newBulk(enqueueParameters+1, `id uuid, key text, parent text, subject text, envelope bytea, payload bytea`, `
	WITH carrier AS (`+enqueue.one+` RETURNING *)
	INSERT INTO {schema}.outbox_bundles
	SELECT id, seq, created_at, due_at, token, floor_created, floor_seq, floor_time, floor_stream, consumer, scope,
		ARRAY(SELECT ROW(r.*)::{schema}.bundled_message FROM {rows}) FROM carrier`).many

func (b *Batch) enqueueBundle(bundle *Bundle, lease time.Duration) {
	rows := bundle.Others
	b.queue(enqueueBundle, append(enqueueArgs([]*Outgoing{bundle.Carrier}, lease),
		column(rows, outgoingID),
		column(rows, func(o *Outgoing) string { return o.Identity.Key }),
		column(rows, func(o *Outgoing) string { return o.Identity.Parent }),
		column(rows, func(o *Outgoing) string { return o.Message.Subject }),
		column(rows, func(o *Outgoing) []byte { return o.Message.envelope() }),
		column(rows, func(o *Outgoing) []byte { return notNull(o.Message.Payload) }))...)
}

// hasUnsent is true if a message in the outbox has this key, or this parent, in a scope.
// Bundles have no index. They are few: no more than the relays hold in memory.
func hasUnsent(column, scope, key string) string {
	return `(EXISTS (SELECT FROM {schema}.outbox o WHERE o.` + column + ` = ` + key + ` AND o.scope || '' = ` + scope + ` OFFSET 0)
		OR (` + scope + `, ` + key + `) IN (SELECT scope, ` + column + ` FROM {schema}.outbox_bundled))`
}

// unsentMessages is the whole outbox, with the columns that operators' views need.
const unsentMessages = `(SELECT id, seq, created_at, not_before, due_at, token, failures, floor_stream, consumer, scope, key, hop, parent,
		subject, ordering_key, reason, error, envelope, payload FROM {schema}.outbox
	UNION ALL SELECT id, seq, created_at, created_at, due_at, token, 0, floor_stream, consumer, scope, key, '', parent,
		subject, NULL, NULL, NULL, envelope, payload FROM {schema}.outbox_bundled)`

// unbundleHaving gives a row of its own to each of the messages in $1.
const unbundleHaving = `SELECT {schema}.unbundle(carrier) FROM (
	SELECT DISTINCT carrier FROM {schema}.outbox_bundled WHERE id = ANY ($1::uuid[]) ORDER BY 1) b`

// unbundleOrphans is for a carrier that a session with triggers switched off has removed.
const unbundleOrphans = `SELECT {schema}.unbundle(carrier) FROM {schema}.outbox_bundles b
	WHERE NOT EXISTS (SELECT FROM {schema}.outbox WHERE id = b.carrier OFFSET 0)`

// sentBundle is a bundle whose messages are all in one stream, and verified.
type sentBundle struct {
	*Bundle
	sent []Sent // in the order of Others
	// moved is the answer. It is false if the bundle had been taken apart.
	moved bool
}

// sortSent picks out the bundles that can be marked sent whole. The rest of the
// messages need rows, so it also returns the carriers whose bundles must be taken apart.
func sortSent(sent []Sent, unsent []Unsent) (whole []*sentBundle, rest []Sent, broken []ID) {
	bundles, byRow := map[*Bundle]bool{}, make(map[*Outgoing]Sent, len(sent))
	for _, s := range sent {
		if s.Row.isBundled() {
			bundles[s.Row.Bundle], byRow[s.Row] = true, s
		} else {
			rest = append(rest, s)
		}
	}
	for _, u := range unsent {
		if u.Row.isBundled() {
			bundles[u.Row.Bundle] = true
		}
	}
	for bundle := range bundles {
		candidate, alike := &sentBundle{Bundle: bundle}, true
		for _, o := range bundle.Others {
			s, isSent := byRow[o]
			if isSent {
				candidate.sent = append(candidate.sent, s)
			}
			alike = alike && isSent && !s.Unverified && s.Stream == candidate.sent[0].Stream
		}
		if alike {
			whole = append(whole, candidate)
		} else {
			rest, broken = append(rest, candidate.sent...), append(broken, bundle.Carrier.ID)
		}
	}
	return whole, rest, broken
}

func (b *Batch) unbundle(carriers []ID) {
	if len(carriers) > 0 {
		b.queue(`SELECT {schema}.unbundle(id) FROM unnest($1::uuid[]) id`, idArgs(carriers))
	}
}

// markBundlesSent must come before any change to the carriers, which would take
// their bundles apart.
func (b *Batch) markBundlesSent(bundles []*sentBundle) {
	for _, bundle := range bundles {
		carrier := bundle.Carrier.ID.arg()
		b.queue(`SELECT FROM {schema}.outbox WHERE id = $1::uuid FOR UPDATE`, carrier)
		b.queue(`WITH b AS (DELETE FROM {schema}.outbox_bundles WHERE carrier = $1::uuid RETURNING *)
			INSERT INTO {schema}.outbox_sent (id, seq, created_at, stream, stream_seq, unverified, consumer, scope, key, hop, parent,
				subject, envelope, payload)
			SELECT m.id, b.seq + m.ordinality, b.created_at, $2::text, ($3::bigint[])[m.ordinality], false, b.consumer, b.scope, m.key, '', m.parent,
				m.subject, m.envelope, m.payload
			FROM b, unnest(b.messages) WITH ORDINALITY m`,
			carrier, bundle.sent[0].Stream, column(bundle.sent, func(s Sent) int64 { return int64(s.Sequence) })).Exec(affected(&bundle.moved))
	}
}

// markTakenApartSent follows markBundlesSent, for the bundles that it did not find.
func (s *Store) markTakenApartSent(ctx context.Context, bundles []*sentBundle) (doubted int, err error) {
	var sent []Sent
	for _, bundle := range bundles {
		if !bundle.moved {
			sent = append(sent, bundle.sent...)
		}
	}
	if len(sent) == 0 {
		return 0, nil
	}
	err = s.do(ctx, func(b *Batch) { b.markSent(sent, &doubted) })
	return doubted, err
}
