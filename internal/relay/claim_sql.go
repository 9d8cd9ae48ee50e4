package relay

import (
	"context"
	"strconv"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/semel/semel/internal/message"
	"github.com/semel/semel/internal/pg"
)

// The bounds of one relay batch.
const (
	batchBytes  = 16 << 20
	chainLength = 256
)

// pileSize is how many messages behind one obstacle are passed over as a whole,
// where fewer are put off one by one.
const pileSize = 100

// BlockedSubjects have a pile of stuck messages. Those go on being tried, and the
// subject's other messages are left untouched until one of them is sent.
var BlockedSubjects = `SELECT subject AS blocked_subject, min(reason) AS blocked_reason FROM {schema}.relay_outbox WHERE blocks_subject
	GROUP BY subject HAVING count(*) >= ` + strconv.Itoa(pileSize)

// OrderedLine is the messages that share an ordering key.
type OrderedLine struct{ Scope, OrderingKey string }

// OfferRequest says which due messages a relay wants.
type OfferRequest struct {
	Limit int
	Lease time.Duration
	// Cursor and Floors are the relay's own. Horizon is how far ahead Offer.Next looks.
	Cursor  *pg.Cursor
	Horizon time.Duration
	Floors  *LineFloors
	// Newest takes the messages that fell due last, to get past a pile of stuck ones.
	Newest bool
	// LongLines comes from the last offer. Only the head of each is looked at.
	LongLines []OrderedLine
}

// Chain is messages to publish one after the other. A message with no
// ordering key is a chain of one.
type Chain []*message.Outgoing

// Offer is due messages, locked until Claim or End.
type Offer struct {
	Chains []Chain
	// Unreadable has the messages in Chains whose envelope does not open.
	Unreadable map[pg.ID]error
	// More is set if other rows may be due now. Otherwise Next is how soon one
	// is, or 0 if none is within the horizon.
	More bool
	Next time.Duration
	// LogIsDue is set if there is work for [SweepLog].
	LogIsDue bool
	// PutOff is how many due messages had to wait behind another.
	PutOff int
	// LongLines is for the next request.
	LongLines []OrderedLine

	db      *pg.DB
	tx      *pg.Tx
	waiting []pg.ID
}

const outgoingColumns = `id, seq, consumer, scope, key, hop, parent, subject, coalesce(ordering_key, ''), envelope, payload, failures,
	coalesce(floor_stream, ''), coalesce(floor_created, 0), coalesce(floor_seq, 0), coalesce(floor_time, 0),
	created_at, needs_listener, unanswered, coalesce(fenced_until <= now(), false)`

func (o *Offer) scan(rows pgx.Rows, extra ...any) (*message.Outgoing, error) {
	row := new(message.Outgoing)
	var envelope []byte
	err := rows.Scan(append(extra, &row.ID, &row.Seq, &row.Consumer, &row.Identity.Scope, &row.Identity.Key, &row.Identity.Hop, &row.Identity.Parent,
		&row.Message.Subject, &row.OrderingKey, &envelope, &row.Message.Payload, &row.Failures,
		&row.SearchFrom.Stream, &row.SearchFrom.Created, &row.SearchFrom.Sequence, &row.SearchFrom.Time,
		&row.CreatedAt, &row.NeedsListener, &row.Unanswered, &row.FencePassed)...)
	if err != nil {
		return nil, err
	}
	if err := row.OpenEnvelope(envelope); err != nil {
		o.Unreadable[row.ID] = err
	}
	return row, nil
}

// behindAnother is true of a message o that has one before it, from floor on. The search goes backwards, where fewer are gone.
func behindAnother(floor string) string {
	return `(SELECT true FROM {schema}.relay_outbox e WHERE e.scope = o.scope AND e.ordering_key = o.ordering_key
		AND e.seq < o.seq AND e.seq >= ` + floor + ` ORDER BY e.seq DESC LIMIT 1) IS NOT NULL`
}

const longLines = `unnest($3::text[], $4::text[]) AS line(scope, ordering_key)`

func offerStatement(order string) string {
	const sized = `SELECT *, octet_length(payload) + octet_length(envelope) AS size`
	return `SELECT waits, locked, ` + outgoingColumns + ` FROM (
		SELECT *, count(*) OVER () AS locked, sum(size) OVER (ORDER BY seq ` + order + `) - size AS bytes_before FROM (
			SELECT * FROM (` + sized + `, ordering_key IS NOT NULL AND ` + behindAnother(lineFloor("o", "$6", "$7")) + ` AS waits FROM {schema}.relay_outbox o
				WHERE ` + pg.DueSince("$5") + `
					AND (reason IS NOT NULL OR subject NOT IN (SELECT blocked_subject FROM (` + BlockedSubjects + `) b))
					AND (ordering_key IS NULL OR (scope, ordering_key) NOT IN (SELECT * FROM ` + longLines + `))
				ORDER BY due_at ` + order + ` LIMIT $1::int FOR UPDATE OF o SKIP LOCKED) others
			UNION ALL SELECT * FROM (` + sized + `, false FROM {schema}.relay_outbox o WHERE due_at + interval '0' <= now() AND id = ANY (ARRAY(
				SELECT (SELECT id FROM {schema}.relay_outbox WHERE scope = line.scope AND ordering_key = line.ordering_key
					AND seq >= ` + lineFloor("line", "$6", "$7") + ` ORDER BY seq LIMIT 1)
				FROM ` + longLines + `)) FOR UPDATE OF o SKIP LOCKED) heads) due) sized
		WHERE bytes_before < $2::bigint ORDER BY seq`
}

var offerOldest, offerNewest = offerStatement("ASC"), offerStatement("DESC")

var nextOutgoing = `SELECT ` + pg.CursorColumns("outbox_by_due", `FROM {schema}.relay_outbox WHERE true`, "$1") + `, ` + anyLogIsDue + `,
	(SELECT coalesce(min(due_at) - now(), '0') FROM {schema}.relay_outbox WHERE due_at > now() AND due_at <= now() + $2::interval)`

// OfferOutgoing locks due messages.
func OfferOutgoing(ctx context.Context, db *pg.DB, request OfferRequest) (*Offer, error) {
	offer := &Offer{db: db, Unreadable: map[pg.ID]error{}}
	statement := offerOldest
	if request.Newest {
		statement = offerNewest
	}
	scopes, orderingKeys := []string{}, []string{}
	for _, line := range request.LongLines {
		scopes, orderingKeys = append(scopes, line.Scope), append(orderingKeys, line.OrderingKey)
	}
	var heads []pg.ID
	var locked, read int
	waiting := map[OrderedLine][]pg.ID{}
	b := db.OwnBatch(request.Lease)
	args := append([]any{request.Limit, batchBytes, scopes, orderingKeys, pg.TimeArg(request.Cursor.From())}, request.Floors.Args()...)
	pg.Each(b.Queue(statement, args...), func(rows pgx.Rows) error {
		var waits bool
		o, err := offer.scan(rows, &waits, &locked)
		if err != nil {
			return err
		}
		read++
		if waits {
			line := OrderedLine{o.Identity.Scope, o.OrderingKey}
			waiting[line] = append(waiting[line], o.ID)
			return nil
		}
		offer.Chains = append(offer.Chains, Chain{o})
		if o.OrderingKey != "" && o.Failures == 0 { // Behind a head that is stuck, others would be claimed in vain.
			heads = append(heads, o.ID)
		}
		return nil
	})
	move := request.Cursor.Move()
	b.Queue(nextOutgoing, move.Arg(), request.Horizon).
		QueryRow(func(row pgx.Row) error {
			return row.Scan(append(move.Targets(), &offer.LogIsDue, &offer.Next)...)
		})
	if len(scopes) > 0 {
		offer.keepLongLines(b, scopes, orderingKeys)
	}
	var err error
	offer.tx, err = db.Begin(ctx, b)
	if err != nil {
		return nil, err
	}
	wentBack := move.End(request.Lease)
	offer.More = locked >= request.Limit || locked > read || wentBack
	offer.sortWaiting(waiting, request.Limit)
	if len(heads) > 0 {
		if err := offer.extend(ctx, heads, min(chainLength, request.Limit/len(heads))); err != nil {
			offer.End(ctx)
			return nil, err
		}
	}
	return offer, nil
}

// keepLongLines carries over those of the lines that are still long.
func (o *Offer) keepLongLines(b *pg.Batch, scopes, orderingKeys []string) {
	pg.Each(b.Queue(`SELECT * FROM unnest($1::text[], $2::text[]) AS line(scope, ordering_key) WHERE EXISTS (
		SELECT FROM {schema}.relay_outbox WHERE scope = line.scope AND ordering_key = line.ordering_key ORDER BY seq DESC OFFSET $3::int - 1)`, scopes, orderingKeys, pileSize),
		func(rows pgx.Rows) error {
			line, err := pgx.RowToStructByPos[OrderedLine](rows)
			o.LongLines = append(o.LongLines, line)
			return err
		})
}

// sortWaiting notes the long lines, up to limit, and leaves the rest to be put off.
func (o *Offer) sortWaiting(waiting map[OrderedLine][]pg.ID, limit int) {
	for line, ids := range waiting {
		if len(ids) >= pileSize && len(o.LongLines) < limit {
			o.LongLines = append(o.LongLines, line)
		} else {
			o.waiting = append(o.waiting, ids...)
		}
	}
	o.PutOff = len(o.waiting)
}

// extend adds to each ordered chain the messages behind its head, up to the
// first that cannot be had. Waiting for one could deadlock two relays.
func (o *Offer) extend(ctx context.Context, heads []pg.ID, length int) error {
	chains := make(map[pg.ID]*Chain, len(heads))
	for i, chain := range o.Chains {
		chains[chain[0].ID] = &o.Chains[i]
	}
	b := o.db.NewBatch()
	pg.Each(b.Queue(`SELECT h.head, next.place, f.* FROM (
			SELECT id AS head, scope, ordering_key, seq FROM {schema}.relay_outbox WHERE id = ANY ($1::uuid[])) h,
		LATERAL (SELECT id AS follower, row_number() OVER w AS place, sum(size) OVER w AS bytes FROM (
			SELECT id, seq, octet_length(payload) + octet_length(envelope) AS size FROM {schema}.relay_outbox
			WHERE scope = h.scope AND ordering_key = h.ordering_key AND seq > h.seq ORDER BY seq LIMIT $2::int) behind
			WINDOW w AS (ORDER BY seq)) next,
		LATERAL (SELECT `+outgoingColumns+` FROM {schema}.relay_outbox WHERE id = next.follower AND next.bytes < $3::bigint
			AND not_before <= now() AND (token IS NULL OR due_at <= now()) FOR UPDATE SKIP LOCKED) f
		ORDER BY 1, 2`, pg.IDArgs(heads), length, batchBytes/len(heads)),
		func(rows pgx.Rows) error {
			var head pg.ID
			var place int
			row, err := o.scan(rows, &head, &place)
			if chain := chains[head]; err == nil && place == len(*chain) {
				*chain = append(*chain, row)
			}
			return err
		})
	return o.tx.Send(ctx, b)
}

var claimOutgoing = pg.NewBulk(`
	UPDATE {schema}.relay_outbox o SET token = $1::uuid, due_at = clock_timestamp() + $2::interval, floor_stream = nullif(r.floor_stream, ''),
		floor_created = r.floor_created, floor_seq = r.floor_seq, floor_time = r.floor_time, fenced_until = NULL
	FROM {rows} WHERE `+ofRows, message.PositionColumns...)

// Claim commits "sending": a token, and each message's SearchFrom as it now stands
// in Chains. Messages that wait behind another are put off, so that they do
// not fill every batch. WakeNextInOrder ends that wait; the time is a fallback.
func (o *Offer) Claim(ctx context.Context, lease time.Duration) error {
	defer o.End(ctx)
	b := o.db.NewBatch()
	if len(o.waiting) > 0 {
		b.Queue(`UPDATE {schema}.relay_outbox o SET token = NULL,
			due_at = now() + least(interval '1 s' + (now() - created_at) / 2, interval '5 min')
			WHERE id = ANY ($1::uuid[]) AND `+behindAnother("0"), pg.IDArgs(o.waiting))
	}
	token := pg.NewToken()
	var rows []*message.Outgoing
	for _, chain := range o.Chains {
		for _, row := range chain {
			row.Token, rows = token, append(rows, row)
		}
	}
	if len(rows) > 0 {
		joinOutbox(b, claimOutgoing, rows, token.Arg(), lease)
	}
	return o.tx.Commit(ctx, b)
}

// End gives up an offer that was not claimed.
func (o *Offer) End(ctx context.Context) { o.tx.End(ctx) }

// renewOutgoing extends the claim on rows that share a token, and reports
// whether it still held on all of them.
func renewOutgoing(ctx context.Context, db *pg.DB, rows []*message.Outgoing, lease time.Duration) (held bool, err error) {
	var renewed int
	err = db.Do(ctx, func(b *pg.Batch) {
		b.Queue(`UPDATE {schema}.relay_outbox SET due_at = clock_timestamp() + $3::interval WHERE id = ANY ($1::uuid[]) AND token = $2::uuid`,
			outgoingIDs(rows), rows[0].Token.Arg(), lease).Exec(pg.Most(&renewed))
	})
	return renewed == len(rows), err
}

// holdsOutgoing reports whether no other relay has taken any of the rows.
func holdsOutgoing(ctx context.Context, db *pg.DB, rows []*message.Outgoing) (held bool, err error) {
	err = db.Do(ctx, func(b *pg.Batch) {
		holdsAll.Queue(b, rows).QueryRow(func(row pgx.Row) error { return row.Scan(&held) })
	})
	return held, err
}

var holdsAll = pg.NewBulk(`
	SELECT bool_and(CASE WHEN r.log = 0 THEN r.token IS NOT DISTINCT FROM (SELECT token FROM {schema}.relay_outbox WHERE id = r.id)
		ELSE EXISTS (SELECT FROM {schema}.relay_logs WHERE id = r.log AND NOT closed) END) FROM {rows}`,
	pg.UUID("id", func(o *message.Outgoing) pg.ID { return o.ID }),
	pg.UUID("token", func(o *message.Outgoing) pg.ID { return o.Token }),
	pg.Bigint("log", func(o *message.Outgoing) int64 { return o.Place.Log }))

func outgoingIDs(rows []*message.Outgoing) []pgtype.UUID {
	return pg.ColumnOf(rows, func(o *message.Outgoing) pgtype.UUID { return o.ID.Arg() })
}
