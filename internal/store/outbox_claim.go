package store

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"
)

// The bounds of one relay batch.
const (
	batchBytes  = 16 << 20
	chainLength = 64
)

// Chain is messages to publish one after the other. A message with no
// ordering key is a chain of one.
type Chain []*Outgoing

// Offer is due messages, locked until Claim or End.
type Offer struct {
	Chains []Chain
	// Unreadable has the messages in Chains whose envelope does not open.
	Unreadable map[ID]error
	// More is set if other rows may be due now. Otherwise Next is how soon one
	// is, or 0 if the outbox has no others.
	More bool
	Next time.Duration

	store   *Store
	tx      *Tx
	waiting []ID
}

const outgoingColumns = `id, consumer, scope, key, hop, parent, coalesce(ordering_key, ''), envelope, payload, failures,
	coalesce(floor_stream, ''), coalesce(floor_created, 0), coalesce(floor_seq, 0), coalesce(floor_time, 0)`

func (o *Offer) scan(rows pgx.Rows, extra ...any) (*Outgoing, error) {
	row := new(Outgoing)
	var envelope []byte
	err := rows.Scan(append(extra, &row.ID, &row.Consumer, &row.Identity.Scope, &row.Identity.Key, &row.Identity.Hop, &row.Identity.Parent,
		&row.OrderingKey, &envelope, &row.Message.Payload, &row.Failures,
		&row.Floor.Stream, &row.Floor.Created, &row.Floor.Sequence, &row.Floor.Time)...)
	if err != nil {
		return nil, err
	}
	if err := row.Message.openEnvelope(envelope); err != nil {
		o.Unreadable[row.ID] = err
	}
	return row, nil
}

const behindAnother = `(SELECT min(seq) FROM {schema}.outbox e WHERE e.scope = o.scope AND e.ordering_key = o.ordering_key) < o.seq`

// OfferOutgoing locks up to limit due messages. They are found by state, never
// by a cursor: ids do not commit in order.
func (s *Store) OfferOutgoing(ctx context.Context, limit int, lease time.Duration) (*Offer, error) {
	offer := &Offer{store: s, Unreadable: map[ID]error{}}
	var heads []ID
	b := s.own(lease)
	each(b.queue(`SELECT waits, locked, `+outgoingColumns+` FROM (
			SELECT *, count(*) OVER () AS locked, sum(size) OVER (ORDER BY seq) - size AS bytes_before FROM (
				SELECT *, octet_length(payload) + octet_length(envelope) AS size,
					ordering_key IS NOT NULL AND `+behindAnother+` AS waits
				FROM {schema}.outbox o WHERE due_at <= now() ORDER BY due_at LIMIT $1::int FOR UPDATE OF o SKIP LOCKED) due) sized
		WHERE bytes_before < $2::bigint ORDER BY seq`, limit, batchBytes),
		func(rows pgx.Rows) error {
			var waits bool
			var locked int
			o, err := offer.scan(rows, &waits, &locked)
			switch {
			case err != nil:
				return err
			case waits:
				offer.waiting = append(offer.waiting, o.ID)
			case o.OrderingKey != "":
				heads = append(heads, o.ID)
				fallthrough
			default:
				offer.Chains = append(offer.Chains, Chain{o})
			}
			offer.More = locked == limit || locked > len(offer.Chains)+len(offer.waiting)
			return nil
		})
	b.queue(`SELECT coalesce(min(due_at) - now(), '0') FROM {schema}.outbox WHERE due_at > now()`).
		QueryRow(func(row pgx.Row) error { return row.Scan(&offer.Next) })
	var err error
	if offer.tx, err = s.Begin(ctx, b); err != nil {
		return nil, err
	}
	if len(heads) > 0 {
		if err := offer.extend(ctx, heads, min(chainLength, limit/len(heads))); err != nil {
			offer.End(ctx)
			return nil, err
		}
	}
	return offer, nil
}

// extend adds to each ordered chain the messages behind its head, up to the
// first that cannot be had. Waiting for one could deadlock two relays.
func (o *Offer) extend(ctx context.Context, heads []ID, length int) error {
	chains := make(map[ID]*Chain, len(heads))
	for i, chain := range o.Chains {
		chains[chain[0].ID] = &o.Chains[i]
	}
	b := o.store.NewBatch()
	each(b.queue(`SELECT h.head, next.place, f.* FROM (
			SELECT id AS head, scope, ordering_key, seq FROM {schema}.outbox WHERE id = ANY ($1::uuid[])) h,
		LATERAL (SELECT id AS follower, row_number() OVER w AS place, sum(octet_length(payload)) OVER w AS bytes FROM (
			SELECT id, seq, payload FROM {schema}.outbox
			WHERE scope = h.scope AND ordering_key = h.ordering_key AND seq > h.seq ORDER BY seq LIMIT $2::int) behind
			WINDOW w AS (ORDER BY seq)) next,
		LATERAL (SELECT `+outgoingColumns+` FROM {schema}.outbox WHERE id = next.follower AND next.bytes < $3::bigint
			AND not_before <= now() AND (token IS NULL OR due_at <= now()) FOR UPDATE SKIP LOCKED) f
		ORDER BY 1, 2`, idArgs(heads), length, batchBytes/len(heads)),
		func(rows pgx.Rows) error {
			var head ID
			var place int
			row, err := o.scan(rows, &head, &place)
			if chain := chains[head]; err == nil && place == len(*chain) {
				*chain = append(*chain, row)
			}
			return err
		})
	return o.tx.Send(ctx, b)
}

var claimOutgoing = newBulk(3, `id uuid, floor_stream text, floor_created bigint, floor_seq bigint, floor_time bigint`, `
	UPDATE {schema}.outbox o SET token = $1::uuid, due_at = clock_timestamp() + $2::interval, floor_stream = nullif(r.floor_stream, ''),
		floor_created = r.floor_created, floor_seq = r.floor_seq, floor_time = r.floor_time
	FROM {rows} WHERE o.id = r.id`)

// Claim commits "sending": a token, and each message's floor as it now stands
// in Chains. Messages that wait behind another are put off, so that they do
// not fill every batch. WakeNextInOrder ends that wait; the time is a fallback.
func (o *Offer) Claim(ctx context.Context, lease time.Duration) error {
	defer o.End(ctx)
	b := o.store.NewBatch()
	if len(o.waiting) > 0 {
		b.queue(`UPDATE {schema}.outbox o SET token = NULL,
			due_at = now() + least(interval '1 s' + (now() - created_at) / 2, interval '5 min')
			WHERE id = ANY ($1::uuid[]) AND `+behindAnother, idArgs(o.waiting))
	}
	token := NewToken()
	var rows []*Outgoing
	for _, chain := range o.Chains {
		for _, row := range chain {
			row.Token, rows = token, append(rows, row)
		}
	}
	if len(rows) > 0 {
		b.queue(claimOutgoing.of(len(rows)), append([]any{token.arg(), lease, column(rows, outgoingID)}, floorColumns(rows)...)...)
	}
	return o.tx.Commit(ctx, b)
}

// End gives up an offer that was not claimed.
func (o *Offer) End(ctx context.Context) { o.tx.End(ctx) }

// RenewOutgoing extends the claim on rows that share a token, and reports
// whether it still held on all of them.
func (s *Store) RenewOutgoing(ctx context.Context, rows []*Outgoing, lease time.Duration) (held bool, err error) {
	ids := make([]ID, len(rows))
	for i, row := range rows {
		ids[i] = row.ID
	}
	var renewed int
	err = s.do(ctx, func(b *Batch) {
		b.queue(`UPDATE {schema}.outbox SET due_at = clock_timestamp() + $3::interval WHERE id = ANY ($1::uuid[]) AND token = $2::uuid`,
			idArgs(ids), rows[0].Token.arg(), lease).Exec(most(&renewed))
	})
	return renewed == len(rows), err
}
