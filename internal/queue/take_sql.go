package queue

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
	"github.com/semel/semel/internal/task"
)

// head is a row that has been leased.
type head struct {
	// Pending has the crashes from before the lease. Its State is Queued or Running, and
	// its Message is empty until it has been read.
	task.Pending
	// lease and isQueued are as in Pending, which Read writes while the lease is being renewed.
	lease    schema.Lease
	isQueued bool
	turn     turn
	Track    pg.ID
	// Position is its place, if it has a track.
	Position int64

	// Depth is how many rows of its track to read, itself included.
	Depth   int
	WasRead bool
	// OrderingKey is nil if no copy has been asked for it.
	OrderingKey *string
	// UnrunAt is the time to compare with the watermark, if the task's key is unknown.
	UnrunAt time.Time
	// Followers is the queued rows right behind it, which its lease covers.
	Followers []*follower
}

type follower struct {
	ID         pg.ID
	Crashes    int
	UnrunAt    time.Time
	Message    schema.Message
	Unreadable error
}

// exchange is one transaction that gives rows back, finds new heads, and leases rows.
type exchange struct {
	Returned []*outcome
	// Vacancies is set if there may be some, from VacanciesFrom on.
	Vacancies     bool
	VacanciesFrom time.Time
	Shares        []*share
	// Own is the rows that the copy has leased.
	Own []pg.ID

	// The rest is the answer. Promoted is the turns of the new heads.
	Taken         []*head
	Promoted      []dueTurn
	VacanciesLeft bool
	Now           time.Time
}

// dueAt is the due time as pending_by_turn and pending_by_lease have it.
const dueAt = `coalesce(due_at, 'infinity')`

// dueInTurn selects columns of the first rows that are due in the turn r. rest is a LIMIT and what follows it.
func dueInTurn(columns, rest string) string {
	from := ` FROM {schema}.task_pending WHERE consumer = $1::text AND ` + mayRun
	return `(SELECT * FROM (SELECT ` + columns + from + ` AND r.filed AND scope = r.scope AND route = r.route AND priority = r.priority
			AND ` + dueAt + ` BETWEEN r.since AND statement_timestamp() ORDER BY ` + dueAt + ` ` + rest + `) filed
		UNION ALL SELECT * FROM (SELECT ` + columns + from + ` AND NOT r.filed AND route IS NULL
			AND due_at BETWEEN r.since AND statement_timestamp() ORDER BY due_at ` + rest + `) unfiled)`
}

var shareColumns = []pg.Column[*share]{
	pg.Bool("filed", func(s *share) bool { return s.Filed }),
	pg.Text("scope", func(s *share) string { return s.Scope }),
	pg.Text("route", func(s *share) string { return s.Route }),
	pg.Int("priority", func(s *share) int { return int(s.Priority) }),
	pg.Time("since", func(s *share) time.Time { return s.Since }),
	pg.Int("tasks", func(s *share) int { return s.Tasks }),
	pg.Int("cap", func(s *share) int { return s.Cap }),
}

// takeDue has the token in $5, the lease and the brief one in $6 and $7, the routes with a cap in $8,
// and in $9 the number of crashes from which a parked task's run is counted only when it starts.
var takeDue = pg.NewBulk(`WITH shares AS MATERIALIZED (
		SELECT r.*, row_number() OVER () AS n, CASE WHEN cap < 0 THEN tasks ELSE greatest(0, least(tasks, cap - (
			SELECT count(*) FROM {schema}.task_pending WHERE consumer = $1::text AND scope = r.scope AND route = r.route
				AND token IS NOT NULL AND `+dueAt+` > statement_timestamp()))) END AS room FROM {rows}),
	picked AS MATERIALIZED (
		SELECT r.n, p.* FROM shares r, LATERAL `+dueInTurn(`id, aside, state, crashes, track, position`, `LIMIT r.room FOR UPDATE SKIP LOCKED`)+` p),
	leased AS (UPDATE {schema}.task_pending SET token = $5::uuid, waits = NULL, updated_at = now(),
			due_at = clock_timestamp() + CASE WHEN state = 'queued' AND route <> ALL ($8::text[]) THEN $7::interval ELSE $6::interval END,
			crashes = crashes + (crashes < $9::int OR state = 'queued')::int,
			state = CASE WHEN state = 'queued' THEN state ELSE 'running' END,
			reason = CASE WHEN state = 'queued' OR `+schema.GoesOn+` THEN reason ELSE 'woken' END,
			error = CASE WHEN `+schema.GoesOn+` THEN error ELSE '' END
		WHERE id = ANY (ARRAY(SELECT id FROM picked)))
	SELECT n, id, aside, CASE WHEN state = 'queued' THEN state ELSE 'running' END, crashes, track, coalesce(position, 0) FROM picked`, shareColumns...)

var nextDue = pg.NewBulk(`SELECT (SELECT due_at FROM `+dueInTurn(`due_at`, `LIMIT 1`)+` first) FROM {rows}`, shareColumns...)

// Exchange runs x. Its commit does not wait for the disk. All that a crash can lose is
// worked out again, and a task that relies on it commits later in the same log.
func (q *store) Exchange(ctx context.Context, x *exchange) error {
	return q.change(ctx, func(b *pg.Batch) {
		b.Queue(`SELECT set_config('synchronous_commit', 'off', true), now()`).QueryRow(func(row pgx.Row) error { return row.Scan(nil, &x.Now) })
		q.giveBack(b, x)
		if len(x.Shares) > 0 {
			q.take(b, x)
		}
	})
}

// take leaves in x.Taken the first row of each turn, then the second of each, and so on.
func (q *store) take(b *pg.Batch, x *exchange) {
	token, round, answered := pg.NewToken(), map[*head]int{}, 0
	args := q.mayRunArgs(x.Own, token.Arg(), q.lease, q.briefLease(), q.caps.routes(), task.SuspectCrashes)
	pg.Each(takeDue.Queue(b, x.Shares, args...), func(rows pgx.Rows) error {
		h := &head{Pending: task.Pending{Token: token}, Depth: 1}
		var n int
		if err := rows.Scan(&n, &h.ID, &h.Aside, &h.State, &h.Crashes, &h.Track, &h.Position); err != nil {
			return err
		}
		s := x.Shares[n-1]
		s.Taken++
		h.lease, h.isQueued = schema.Lease{ID: h.ID, Token: token}, h.State == schema.Queued
		h.turn, round[h], x.Taken = s.turn, s.Taken, append(x.Taken, h)
		return nil
	})
	pg.Each(nextDue.Queue(b, x.Shares, q.mayRunArgs(x.Own)...), func(rows pgx.Rows) error {
		if answered++; answered == len(x.Shares) {
			slices.SortStableFunc(x.Taken, func(a, b *head) int {
				return cmp.Or(cmp.Compare(b.turn.Priority, a.turn.Priority), cmp.Compare(round[a], round[b]))
			})
		}
		return rows.Scan(pg.NullTime(&x.Shares[answered-1].Next))
	})
}

// The statements below read the rows h that still have the lease in $1. A crash of Postgres may have undone it.
const (
	leasedHeads = `(SELECT r.*, row_number() OVER () AS n FROM {rows}) r,
		LATERAL (SELECT * FROM {schema}.task_pending WHERE id = r.id AND token = $1::uuid OFFSET 0) h`
	behindHead = `LATERAL (SELECT *, row_number() OVER () AS nth FROM (
		SELECT id, state, behind, crashes, unrun_at, envelope, payload, stream, stream_seq, stored_at FROM {schema}.task_pending
		WHERE track = h.track AND (position, rank, serial) > (h.position, h.rank, h.serial) ORDER BY position, rank, serial LIMIT r.depth - 1) next) f`
	// A task that is in a worker's hands for longer than keys are kept may have run elsewhere meanwhile.
	messageColumns = `least(coalesce(unrun_at, stored_at), now()), envelope, payload, stream, stream_seq, stored_at`
	messageSize    = `octet_length(envelope) + coalesce(octet_length(payload), 0)`
)

var (
	headColumns = []pg.Column[*head]{pg.UUID("id", func(h *head) pg.ID { return h.ID }), pg.Int("depth", func(h *head) int { return h.Depth })}

	readHeads = pg.NewBulk(`SELECT n, scope, key, hop, ordering_key, subject,
			CASE WHEN aside THEN '' ELSE coalesce((SELECT cancelled FROM {schema}.task_keys WHERE id = p.id), '') END, `+task.ProgressColumns+`, `+messageColumns+`
		FROM (SELECT n, h.*, sum(`+messageSize+`) OVER (ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) AS before FROM `+leasedHeads+`) p
		WHERE coalesce(before, 0) < $2::bigint`, headColumns...)

	// If they are too large, the first follower of each head comes before the second of any.
	readFollowers = pg.NewBulk(`SELECT n, nth, id, crashes, `+messageColumns+` FROM (
			SELECT *, sum(`+messageSize+`) OVER (ORDER BY nth, n ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) AS before
			FROM (SELECT n, f.* FROM `+leasedHeads+`, `+behindHead+` WHERE f.state = 'queued' AND f.behind) f) f
		WHERE coalesce(before, 0) < $2::bigint ORDER BY nth, n`, headColumns...)

	// Any task of a group may be the one that kills its process, so after a crash all are counted.
	suspectFollowers = pg.NewBulk(`UPDATE {schema}.task_pending p SET crashes = p.crashes + 1 + (p.crashes = 0)::int WHERE id = ANY (ARRAY(
			SELECT f.id FROM `+leasedHeads+`, `+behindHead+`, LATERAL (
				SELECT FROM {schema}.task_pending WHERE id = f.id AND state = 'queued' FOR UPDATE SKIP LOCKED) free))`, headColumns...)
)

// Read fetches the messages of heads that share a lease, and their followers, as far as they
// fit. A damaged row is no error, since that would keep its neighbours from running.
func (q *store) Read(ctx context.Context, heads []*head) error {
	token := heads[0].Token.Arg()
	deep := slices.DeleteFunc(slices.Clone(heads), func(h *head) bool { return h.Depth == 1 })
	crashed := slices.DeleteFunc(slices.Clone(deep), func(h *head) bool { return h.Crashes == 0 })
	return q.db.Do(ctx, func(b *pg.Batch) {
		pg.Each(readHeads.Queue(b, heads, token, maxQueueBytes), func(rows pgx.Rows) error {
			var n int
			var read head
			progress := read.Targets()
			err := scanMessage(rows, &read.UnrunAt, &read.Message, &read.Unreadable, slices.Concat(
				[]any{&n, &read.Scope, &read.Key, &read.Hop, &read.OrderingKey, &read.Message.Subject, &read.Cancelled}, progress[:len(progress)-1]))
			if err != nil {
				return err
			}
			h := heads[n-1]
			read.ID, read.Aside, read.State, read.Token, read.Crashes = h.ID, h.Aside, h.State, h.Token, h.Crashes
			h.Pending, h.OrderingKey, h.UnrunAt, h.WasRead = read.Pending, read.OrderingKey, read.UnrunAt, true
			return nil
		})
		if len(deep) > 0 {
			pg.Each(readFollowers.Queue(b, deep, token, maxQueueBytes), func(rows pgx.Rows) error {
				var n, nth int
				f := new(follower)
				if err := scanMessage(rows, &f.UnrunAt, &f.Message, &f.Unreadable, []any{&n, &nth, &f.ID, &f.Crashes}); err != nil {
					return err
				}
				if h := deep[n-1]; nth == len(h.Followers)+1 { // There is no parked row between them.
					h.Followers = append(h.Followers, f)
				}
				return nil
			})
		}
		if len(crashed) > 0 {
			suspectFollowers.Queue(b, crashed, token)
		}
	})
}

// scanMessage reads some columns, and then messageColumns.
func scanMessage(rows pgx.Rows, unrunAt *time.Time, m *schema.Message, unreadable *error, first []any) error {
	var envelope []byte
	var sequence int64
	err := rows.Scan(append(first, unrunAt, &envelope, &m.Payload, &m.Stream, &sequence, pg.NullTime(&m.StoredAt))...)
	m.Sequence, *unreadable = uint64(sequence), m.OpenEnvelope(envelope)
	return err
}
