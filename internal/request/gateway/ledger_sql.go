package gateway

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/internal/journal"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/request"
)

// delivery is what has become of a client's request for a tool.
type delivery string

const (
	waiting  delivery = "waiting"  // or its gateway has died
	answered delivery = "answered" // the call's answer was written to its client
	left     delivery = "left"     // its client cancelled or hung up
	refused  delivery = "refused"  // its client was told that the call has no answer
)

// record is a call as the journal has it, without its input and output, which may be large.
type record struct {
	journal.Effect
	// size is that of the input and the output together.
	size int
	// described is false of a call from schema version 2. asker is nil if its scope says who made it.
	described bool
	asker     request.Asker
	// delivery is the state of the last request for it, which has had its answer for sinceReady.
	delivery                delivery
	sinceChange, sinceReady time.Duration

	standing standing
}

// maxCompared is how many of the newest equal calls are searched for the caller's own, under replay and hold.
const maxCompared = 32

// readRecords reads, newest first, the calls that bear on c: those with its key, and
// of the equal ones those that are open, the newest, and those whose answer may be owed.
func (g *gateway) readRecords(b *pg.Batch, c *call, into *[]*record) {
	ids, likenesses, newest := []pg.ID{c.joined}, []pg.ID{}, 1
	for scope := range map[string]bool{c.scope: true, "": true, c.guess: true} {
		ids = append(ids, journal.EffectID(g.Name, scope, c.key, labelGiven))
		likenesses = append(likenesses, g.likeness(scope, c))
	}
	if c.rule.marked() {
		newest = maxCompared
	}
	pg.Each(b.Queue(`SELECT e.id, name, scope, key, label, CASE WHEN `+journal.IsAbsentByNow+` THEN 'failed' ELSE state END,
			attempt, token, e.fingerprint, error, resembles, approved,
			coalesce(clock_timestamp() - deadline, '0'), octet_length(input) + coalesce(octet_length(output), 0), c.effect IS NOT NULL, c.asker,
			coalesce(r.delivery, 'refused'), clock_timestamp() - updated_at, clock_timestamp() - greatest(updated_at, r.at)
		FROM {schema}.journal_effects e
		LEFT JOIN LATERAL (SELECT * FROM {schema}.gateway_calls WHERE effect = e.id LIMIT 1) c ON true
		LEFT JOIN LATERAL (SELECT at, state AS delivery FROM {schema}.gateway_requests WHERE effect = e.id ORDER BY at DESC LIMIT 1) r ON true
		WHERE e.id = ANY ($1::uuid[]
			|| ARRAY(SELECT id FROM {schema}.journal_effects WHERE key = $2::text AND state || '' <> 'failed' AND CASE WHEN name = $3::text THEN NOT $4::boolean
				ELSE $5::boolean AND name LIKE '`+defaultPrefix+`%' AND fingerprint = $6::bytea AND (scope = $7::text OR NOT $4::boolean) END LIMIT 10)
			|| ARRAY(SELECT id FROM {schema}.journal_effects WHERE state IN ('calling', 'unknown', 'held') AND name = $3::text AND fingerprint = $6::bytea)
			|| ARRAY(SELECT n.id FROM unnest($8::uuid[]) AS l (likeness), LATERAL (
				(SELECT id FROM {schema}.journal_effects WHERE likeness = l.likeness ORDER BY guard_until DESC LIMIT $9::int) UNION ALL
				(SELECT id FROM {schema}.journal_effects WHERE likeness = l.likeness AND state || '' = 'done' ORDER BY guard_until DESC LIMIT $9::int)) n)
			|| ARRAY(SELECT o.id FROM {schema}.gateway_requests u, LATERAL (SELECT id FROM {schema}.journal_effects
				WHERE id = u.effect AND name = $3::text AND updated_at > now() - $10::interval OFFSET 0) o
				WHERE u.fingerprint = $6::bytea AND u.state <> 'answered'))
		ORDER BY guard_until DESC`,
		pg.IDArgs(ids), c.key, g.Name, c.named, g.unnamed, c.fingerprint, c.scope, pg.IDArgs(likenesses), newest, replayFor),
		func(rows pgx.Rows) error {
			r := new(record)
			*into = append(*into, r)
			return rows.Scan(&r.ID, &r.Name, &r.Scope, &r.Key, &r.Label, &r.State, &r.Attempt, &r.Token, &r.Fingerprint, &r.Error, &r.Resembles, &r.Approved,
				&r.SinceDeadline, &r.size, &r.described, &r.asker, &r.delivery, &r.sinceChange, &r.sinceReady)
		})
}

// readValues fills in a record's input and output.
func readValues(ctx context.Context, db *pg.DB, r *record) error {
	return db.Do(ctx, func(b *pg.Batch) {
		b.Queue(`SELECT input, output FROM {schema}.journal_effects WHERE id = $1::uuid`, r.ID.Arg()).
			QueryRow(func(row pgx.Row) error { return row.Scan(&r.Input, &r.Output) })
	})
}

// describe notes who has made an intent, if it was written. One that reuses the
// record of an earlier try may have other arguments, or be another caller's.
func describe(b *pg.Batch, c *call, in *journal.Intent) {
	r := in.Record
	if !r.Token.IsZero() {
		b.Queue(`UPDATE {schema}.journal_effects SET input = $3::bytea, fingerprint = $4::bytea, label = $5::text WHERE id = $1::uuid AND token = $2::uuid`,
			r.ID.Arg(), in.Token.Arg(), r.Input, r.Fingerprint, r.Label)
	}
	var asker []byte
	if !c.named || r.Scope != c.scope {
		asker = encode(c.asker)
	}
	b.Queue(`INSERT INTO {schema}.gateway_calls SELECT id, convert_from($3::bytea, 'UTF8')::jsonb FROM {schema}.journal_effects
		WHERE id = $1::uuid AND token = $2::uuid ON CONFLICT (effect) DO UPDATE SET asker = excluded.asker`, r.ID.Arg(), in.Token.Arg(), asker)
}

// join makes c a request for a record. If a token is given, the record must have it.
func join(b *pg.Batch, c *call, effect, token pg.ID) {
	b.Queue(`INSERT INTO {schema}.gateway_requests (id, effect, handle, fingerprint, state)
		SELECT $1::uuid, id, $3::uuid, fingerprint, 'waiting' FROM {schema}.journal_effects WHERE id = $2::uuid AND (token = $4::uuid OR $5::boolean)
		ON CONFLICT (id) DO UPDATE SET effect = excluded.effect, at = excluded.at`,
		c.id.Arg(), effect.Arg(), c.handle.Arg(), token.Arg(), token.IsZero())
}

// endRequest records how a waiting request has ended. One that was answered
// may still turn out to have left, if the answer never reached its client.
func endRequest(ctx context.Context, db *pg.DB, id pg.ID, state delivery) error {
	return db.Do(ctx, func(b *pg.Batch) {
		b.Queue(`UPDATE {schema}.gateway_requests SET state = $2::text, ended_at = least(ended_at, clock_timestamp())
			WHERE id = $1::uuid AND (state = 'waiting' OR state = 'answered' AND $2::text = 'left')`,
			id.Arg(), string(state))
	})
}

// cancelRequest records that a client has stopped waiting, and reports
// whether there is such a request. One that was answered less than crossing ago
// counts too, since a client drops the answer to a request that it has cancelled.
func cancelRequest(ctx context.Context, db *pg.DB, handle pg.ID) (found bool, err error) {
	err = db.Do(ctx, func(b *pg.Batch) {
		b.Queue(`UPDATE {schema}.gateway_requests SET state = 'left', ended_at = least(ended_at, clock_timestamp())
			WHERE id = (SELECT id FROM {schema}.gateway_requests WHERE handle = $1::uuid ORDER BY at DESC LIMIT 1)
				AND (state IN ('waiting', 'left') OR state = 'answered' AND ended_at > clock_timestamp() - $2::interval)`,
			handle.Arg(), crossing).Exec(pg.Affected(&found))
	})
	return found, err
}
