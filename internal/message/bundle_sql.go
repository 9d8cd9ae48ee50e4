package message

import (
	"slices"
	"time"

	"github.com/semel/semel/internal/pg"
)

// leastBundled is the number of messages from which a bundle is less to write than their rows.
const leastBundled = 8

// Bundle is claimed messages of one commit that are stored in one row, which is far less
// to write and to delete. It is either marked sent whole, or taken apart into rows of the outbox.
type Bundle struct{ Messages []*Outgoing }

// ID is the id of its row.
func (b *Bundle) ID() pg.ID { return b.Messages[0].ID }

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
	bundle := &Bundle{Messages: alike}
	for _, o := range alike {
		o.Bundle = bundle
	}
}

func (o *Outgoing) travelsWith(other *Outgoing) bool {
	return o.Consumer == other.Consumer && o.Identity.Scope == other.Identity.Scope && o.SearchFrom == other.SearchFrom
}

var insertBundle = pg.NewBulk(`
	INSERT INTO {schema}.relay_bundles (id, created_at, due_at, token, floor_stream, floor_created, floor_seq, floor_time, consumer, scope, messages)
	SELECT $1::uuid, now(), clock_timestamp() + $2::interval, $3::uuid, $4::text, $5::bigint, $6::bigint, $7::bigint, $8::text, $9::text,
		ARRAY(SELECT ROW(r.*)::{schema}.bundled_message FROM {rows})`,
	slices.Concat(PositionColumns[:1], contentColumns)...)

func queueBundle(b *pg.Batch, bundle *Bundle, lease time.Duration) {
	first := bundle.Messages[0]
	from := first.SearchFrom
	insertBundle.Queue(b, bundle.Messages, bundle.ID().Arg(), lease, first.Token.Arg(),
		from.Stream, from.Created, int64(from.Sequence), from.Time, first.Consumer, first.Identity.Scope)
}

// HasUnsent is true if a message in the outbox has this key, or this parent, in a scope.
// Bundles have no index by key. They are few: no more than the relays hold in memory.
func HasUnsent(column, scope, key string) string {
	return `(EXISTS (SELECT FROM {schema}.relay_outbox o WHERE o.` + column + ` = ` + key + ` AND o.scope || '' = ` + scope + ` OFFSET 0)
		OR (` + scope + `, ` + key + `) IN (SELECT scope, ` + column + ` FROM {schema}.relay_bundled))`
}

// UnsentMessages is the whole outbox, with the columns that operators' views need.
const UnsentMessages = `(SELECT id, seq, created_at, not_before, due_at, token, failures, floor_stream, consumer, scope, key, hop, parent,
		subject, ordering_key, reason, error, envelope, payload FROM {schema}.relay_outbox
	UNION ALL SELECT id, seq, created_at, created_at, due_at, token, 0, floor_stream, consumer, scope, key, '', parent,
		subject, NULL, NULL, NULL, envelope, payload FROM {schema}.relay_bundled)`
