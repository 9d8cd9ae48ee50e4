package store

import (
	"bytes"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/semel/semel"
)

// Ending is how a key was finished, as keys.outcome has it.
type Ending string

// The endings. A key with none is unfinished, and has a row in pending.
const (
	Done      Ending = "done"
	Abandoned Ending = "abandoned"
	Discarded Ending = "discarded"
)

// Claim is a question to the inbox about one key, and the answer.
type Claim struct {
	ID          ID
	Identity    semel.Identity
	Fingerprint []byte // nil matches any
	StoredAt    time.Time
	// Copies is how many arrivals this claim stands for: 0 when a lease's
	// holder comes back to its own key.
	Copies int

	Fresh   bool // the key was unknown, and this transaction has inserted it
	Differs bool // the key is known with another fingerprint
	Ending  Ending
	Result  []byte
	// LeftOut is set if the result is too large to come with those of many keys.
	LeftOut bool
	// Cancelled is the reason, if the key is cancelled. Placeholder is set if that
	// was before any task came.
	Cancelled   string
	Placeholder bool
}

// MaxSharedCommit bounds the bytes of results and messages in a transaction that
// tasks share.
const MaxSharedCommit = 2 << 20

// The update is what locks a known key, and it is a write on purpose: its commit
// waits for a synchronous standby. last_seen is never before the broker's time,
// so that a skewed clock cannot put a message above the watermark that purging
// its key sets. xmax is 0 only in a row that was inserted.
func claimStatement(where, results string) bulk {
	return newBulk(3,
		`id uuid, stored_at timestamptz, copies int, scope text, key text, hop text, root text, parent text, fingerprint bytea`, `
		INSERT INTO {schema}.keys AS k (id, last_seen, duplicates, consumer, scope, key, hop, root, parent, fingerprint, outcome, finished_at)
		SELECT id, greatest(now(), stored_at), copies - 1, $1::text, scope, key, hop, root, parent, fingerprint,
			CASE WHEN $2::boolean THEN 'done' END, CASE WHEN $2::boolean THEN now() END
		FROM {rows} WHERE `+where+`
		ON CONFLICT (id) DO UPDATE SET last_seen = greatest(k.last_seen, excluded.last_seen),
			duplicates = CASE WHEN k.fingerprint <> excluded.fingerprint THEN k.duplicates
				ELSE least(k.duplicates, 2000000000) + excluded.duplicates + 1 END
		RETURNING id, xmax = 0, coalesce(outcome, ''), coalesce(cancelled, ''), finished_at IS NULL, CASE WHEN xmax <> 0 THEN fingerprint END, `+results)
}

var (
	claimKeys = claimStatement("true", `CASE WHEN octet_length(result) <= $12::int THEN result END, coalesce(octet_length(result) > $12::int, false)`)
	// WHERE is evaluated before the one row is inserted, and RETURNING after.
	claimKeyAndSet = claimStatement(taskSettings("$12", "$13"), `result, false,
		set_config('lock_timeout', current_setting('semel.lock_timeout'), true),
		(SELECT watermark FROM {schema}.consumers WHERE name = $1::text)`).one
)

// Claim inserts or locks each key, and fills in the answers. The ids must
// differ. If finished is set, a fresh key is stored as done.
func (b *Batch) Claim(consumer string, claims []*Claim, finished bool) {
	b.store.Records.add(len(claims))
	// One order everywhere, so that two batches cannot deadlock on their keys.
	claims = slices.Clone(claims)
	slices.SortFunc(claims, func(a, b *Claim) int { return a.compare(b.ID) })
	largest := MaxValue
	if len(claims) > 1 {
		largest = MaxSharedCommit / len(claims)
	}
	args := append(claimArgs(consumer, claims, finished), largest)
	readClaims(b.queue(claimKeys.of(len(claims)), args...), claims)
}

// QuickClaim is TaskBatch, Claim and Claimed in one statement, for the common
// case: one key, on a message too young for a purge that is under way to matter.
func (s *Store) QuickClaim(settings TaskSettings, consumer string, c *Claim, watermark *pgtype.Timestamptz) *Batch {
	b, claims := s.beginTask(settings), []*Claim{c}
	s.Records.add(1)
	args := append(claimArgs(consumer, claims, false), millis(settings.ClaimWait), millis(settings.Idle))
	readClaims(b.queue(claimKeyAndSet, args...), claims, nil, watermark)
	return b
}

func (c *Claim) compare(id ID) int { return bytes.Compare(c.ID[:], id[:]) }

func claimArgs(consumer string, claims []*Claim, finished bool) []any {
	return append(make([]any, 0, 13), consumer, finished,
		column(claims, func(c *Claim) pgtype.UUID { return c.ID.arg() }),
		column(claims, func(c *Claim) pgtype.Timestamptz { return timeArg(c.StoredAt) }),
		column(claims, func(c *Claim) int32 { return int32(c.Copies) }),
		column(claims, func(c *Claim) string { return c.Identity.Scope }),
		column(claims, func(c *Claim) string { return c.Identity.Key }),
		column(claims, func(c *Claim) string { return c.Identity.Hop }),
		column(claims, func(c *Claim) string { return c.Identity.Root }),
		column(claims, func(c *Claim) string { return c.Identity.Parent }),
		column(claims, func(c *Claim) []byte { return c.Fingerprint }))
}

// readClaims fills in the answers of claims that are sorted by id.
func readClaims(q *pgx.QueuedQuery, claims []*Claim, extra ...any) {
	var row struct {
		id                ID
		fresh, leftOut    bool
		ending, cancelled string
		unfinished        bool
		known, result     []byte
	}
	targets := append([]any{&row.id, &row.fresh, &row.ending, &row.cancelled, &row.unfinished, &row.known, &row.result, &row.leftOut}, extra...)
	each(q, func(rows pgx.Rows) error {
		if err := rows.Scan(targets...); err != nil {
			return err
		}
		i, ok := slices.BinarySearchFunc(claims, row.id, (*Claim).compare)
		if !ok {
			return fmt.Errorf("the inbox answered for %s, which was not claimed", row.id)
		}
		c := claims[i]
		c.Fresh, c.Ending, c.Result, c.LeftOut = row.fresh, Ending(row.ending), row.result, row.leftOut
		c.Cancelled, c.Placeholder = row.cancelled, row.unfinished && row.ending != ""
		c.Differs = row.known != nil && c.Fingerprint != nil && !bytes.Equal(row.known, c.Fingerprint)
		return nil
	})
}

// Claimed ends the claiming part of a task's transaction. It sets the lock
// timeout for the rest, the session's own if wait is 0, and reads the
// watermark. That must be a statement after the claim, to see a purge that the
// claim waited for. Above READ COMMITTED even that is not enough, so for a
// message old enough to be affected, lock makes such a purge fail the read.
func (b *Batch) Claimed(consumer string, wait time.Duration, lock bool, watermark *pgtype.Timestamptz) {
	const statement = `SELECT set_config('lock_timeout', coalesce(nullif($2::text, ''), current_setting('semel.lock_timeout')), true),
		(SELECT watermark FROM {schema}.consumers WHERE name = $1::text`
	sql, timeout := statement+`)`, ""
	if lock {
		sql = statement + ` FOR SHARE)`
	}
	if wait > 0 {
		timeout = millis(wait)
	}
	b.queue(sql, consumer, timeout).QueryRow(func(row pgx.Row) error { return row.Scan(nil, watermark) })
}

// Finish is the ending of a claimed key.
type Finish struct {
	ID       ID
	Ending   Ending
	Attempts int
	Result   []byte
}

var finishKeys = newBulk(1, `id uuid, outcome text, attempts int, result bytea`, `
	UPDATE {schema}.keys k SET outcome = r.outcome, attempts = r.attempts, result = r.result, finished_at = now()
	FROM {rows} WHERE k.id = r.id`)

// Finish records how the keys ended.
func (b *Batch) Finish(keys []Finish) {
	b.queue(finishKeys.of(len(keys)),
		column(keys, func(f Finish) pgtype.UUID { return f.ID.arg() }),
		column(keys, func(f Finish) string { return string(f.Ending) }),
		column(keys, func(f Finish) int32 { return int32(f.Attempts) }),
		column(keys, func(f Finish) []byte { return f.Result }))
}

// finishKey has the key's id, ending, attempts and result in the four parameters from
// first on. The key's row is there, so the statement always updates; as an insert it
// needs no setting to go by index.
func finishKey(first int) string {
	return fmt.Sprintf(`INSERT INTO {schema}.keys (id, last_seen, consumer, scope, key, hop, root, parent)
		SELECT $%d::uuid, now(), '', '', '', '', '', '' WHERE `+sameTransaction+`
		ON CONFLICT (id) DO UPDATE SET outcome = $%d::text, attempts = $%d::int, result = $%d::bytea, finished_at = now()`,
		first, first+1, first+2, first+3)
}

var (
	finishAlone      = finishKey(1)
	finishAndEnqueue = `WITH finished AS (` + finishKey(enqueueParameters+1) + `) ` + enqueue.one
)

// QuickClosing is Closing, Finish and Enqueue for the common case of one key. With
// no message or one, it is one statement.
func (s *Store) QuickClosing(key Finish, outgoing []*Outgoing, lease time.Duration) *Batch {
	b, args := s.NewBatch(), []any{key.ID.arg(), string(key.Ending), int32(key.Attempts), key.Result}
	if len(outgoing) == 1 {
		b.queue(finishAndEnqueue, append(enqueueArgs(outgoing, lease), args...)...)
		return b
	}
	b.queue(finishAlone, args...)
	b.Enqueue(outgoing, lease)
	return b
}

// Result reads the result that a claim has left out.
func (s *Store) Result(ctx context.Context, id ID) (result []byte, err error) {
	err = s.do(ctx, func(b *Batch) {
		b.queue(`SELECT result FROM {schema}.keys WHERE id = $1::uuid`, id.arg()).
			QueryRow(func(row pgx.Row) error { return row.Scan(&result) })
	})
	return result, err
}

// Uncount takes back the duplicates that a claim has counted, for a message that
// will come again.
func (b *Batch) Uncount(c *Claim) {
	b.queue(`UPDATE {schema}.keys SET duplicates = duplicates - $2::int WHERE id = $1::uuid`, c.ID.arg(), c.Copies)
}

// Forget removes an unfinished key, so that its caller can try again.
func (b *Batch) Forget(id ID) {
	b.queue(`DELETE FROM {schema}.keys WHERE id = $1::uuid AND outcome IS NULL`, id.arg())
}
