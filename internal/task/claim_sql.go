package task

import (
	"bytes"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/kit/text"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// Claim is a question to the inbox about one key, and the answer.
type Claim struct {
	ID          pg.ID
	Identity    semel.Identity
	Subject     string // empty for a request
	Fingerprint []byte // nil matches any
	Sent        *Sent
	StoredAt    time.Time
	// Copies is how many arrivals this claim stands for: 0 when a lease's
	// holder comes back to its own key.
	Copies int

	Fresh   bool // the key was unknown, and this transaction has inserted it
	Differs bool // the key is known with another fingerprint
	Ending  schema.Ending
	Result  []byte
	// LeftOut is set if the result is too large to come with those of many keys.
	LeftOut bool
	// Cancelled is the reason, if the key is cancelled. Placeholder is set if that
	// was before any task came.
	Cancelled   string
	Placeholder bool
}

// The update is what locks a known key, and it is a write on purpose: its commit
// waits for a synchronous standby. last_seen is never before the broker's time,
// so that a skewed clock cannot put a message above the watermark that purging
// its key sets. xmax is 0 only in a row that was inserted. [Sent] says why an HTTP
// request's fingerprint has a column of its own.
func claimStatement(where, results string) *pg.Bulk[*Claim] {
	return pg.NewBulk(`
		INSERT INTO {schema}.task_keys AS k (id, last_seen, duplicates, consumer, scope, key, hop, root, parent, subject, fingerprint, content_fingerprint, outcome, finished_at)
		SELECT id, greatest(now(), stored_at), copies - 1, $1::text, scope, key, hop, root, parent, nullif(subject, ''),
			CASE WHEN NOT http THEN fingerprint END, CASE WHEN http THEN fingerprint END,
			CASE WHEN $2::boolean THEN 'done' END, CASE WHEN $2::boolean THEN now() END
		FROM {rows} WHERE `+where+`
		ON CONFLICT (id) DO UPDATE SET last_seen = greatest(k.last_seen, excluded.last_seen),
			duplicates = CASE WHEN coalesce(k.content_fingerprint, k.fingerprint) <> coalesce(excluded.content_fingerprint, excluded.fingerprint) THEN k.duplicates
				ELSE least(k.duplicates, 2000000000) + excluded.duplicates + 1 END
		RETURNING id, xmax = 0, CASE WHEN finished_at IS NULL THEN '' ELSE outcome END, coalesce(cancelled, ''), `+schema.HasArrived+`,
			CASE WHEN xmax <> 0 THEN fingerprint END, CASE WHEN xmax <> 0 THEN content_fingerprint END, `+results,
		pg.UUID("id", func(c *Claim) pg.ID { return c.ID }),
		pg.Time("stored_at", func(c *Claim) time.Time { return c.StoredAt }),
		pg.Int("copies", func(c *Claim) int { return c.Copies }),
		pg.Text("scope", func(c *Claim) string { return c.Identity.Scope }),
		pg.Text("key", func(c *Claim) string { return c.Identity.Key }),
		pg.Text("hop", func(c *Claim) string { return c.Identity.Hop }),
		pg.Text("root", func(c *Claim) string { return c.Identity.Root }),
		pg.Text("parent", func(c *Claim) string { return c.Identity.Parent }),
		pg.Text("subject", func(c *Claim) string { return text.Safe(c.Subject) }),
		pg.Bool("http", func(c *Claim) bool { return c.Sent != nil }),
		pg.Bytes("fingerprint", func(c *Claim) []byte { return c.Fingerprint }))
}

var (
	claimMany = claimStatement("true", `CASE WHEN octet_length(result) <= $3::int THEN result END, coalesce(octet_length(result) > $3::int, false)`)
	// WHERE is evaluated before the one row is inserted, and RETURNING after.
	claimKeyAndSet = claimStatement(taskSettings("$3", "$4"), `result, false,
		set_config('lock_timeout', current_setting('semel.lock_timeout'), true),
		(SELECT watermark FROM {schema}.task_consumers WHERE name = $1::text)`)
)

// claimKeys inserts or locks each key, and fills in the answers. The ids must
// differ. If finished is set, a fresh key is stored as done.
func claimKeys(b *pg.Batch, consumer string, claims []*Claim, finished bool) {
	b.DB.Records.Add(len(claims))
	// One order everywhere, so that two batches cannot deadlock on their keys.
	claims = slices.Clone(claims)
	slices.SortFunc(claims, func(a, b *Claim) int { return a.compare(b.ID) })
	largest := schema.MaxValue
	if len(claims) > 1 {
		largest = pg.MaxSharedCommit / len(claims)
	}
	readClaims(claimMany.Queue(b, claims, consumer, finished, largest), claims)
}

// quickClaim is TaskBatch, Claim and Claimed in one statement, for the common
// case: one key, on a message too young for a purge that is under way to matter.
func quickClaim(db *pg.DB, settings TaskSettings, consumer string, c *Claim, watermark *pgtype.Timestamptz) *pg.Batch {
	b, claims := beginTask(db, settings), []*Claim{c}
	db.Records.Add(1)
	q := claimKeyAndSet.Queue(b, claims, consumer, false, pg.Millis(settings.ClaimWait), pg.Millis(settings.Idle))
	readClaims(q, claims, nil, watermark)
	return b
}

func (c *Claim) compare(id pg.ID) int { return bytes.Compare(c.ID[:], id[:]) }

// readClaims fills in the answers of claims that are sorted by id.
func readClaims(q *pgx.QueuedQuery, claims []*Claim, extra ...any) {
	var row struct {
		id                pg.ID
		fresh, leftOut    bool
		ending, cancelled string
		arrived           bool
		known             Stored
		result            []byte
	}
	targets := append([]any{&row.id, &row.fresh, &row.ending, &row.cancelled, &row.arrived, &row.known.Fingerprint, &row.known.Content, &row.result, &row.leftOut}, extra...)
	pg.Each(q, func(rows pgx.Rows) error {
		if err := rows.Scan(targets...); err != nil {
			return err
		}
		i, ok := slices.BinarySearchFunc(claims, row.id, (*Claim).compare)
		if !ok {
			return fmt.Errorf("the inbox answered for %s, which was not claimed", row.id)
		}
		c := claims[i]
		c.Fresh, c.Ending, c.Result, c.LeftOut = row.fresh, schema.Ending(row.ending), row.result, row.leftOut
		c.Cancelled, c.Placeholder = row.cancelled, !row.arrived
		c.Differs = row.known.Differs(c.Fingerprint)
		if c.Differs && row.known.HasBytesOf(c.Sent) {
			c.Differs, c.Copies = false, 0 // The statement has counted no duplicate to take back.
		}
		return nil
	})
}

// endClaim ends the claiming part of a task's transaction. It sets the lock
// timeout for the rest, the session's own if wait is 0, and reads the
// watermark. That must be a statement after the claim, to see a purge that the
// claim waited for. Above READ COMMITTED even that is not enough, so for a
// message old enough to be affected, lock makes such a purge fail the read.
func endClaim(b *pg.Batch, consumer string, wait time.Duration, lock bool, watermark *pgtype.Timestamptz) {
	const statement = `SELECT set_config('lock_timeout', coalesce(nullif($2::text, ''), current_setting('semel.lock_timeout')), true),
		(SELECT watermark FROM {schema}.task_consumers WHERE name = $1::text`
	sql, timeout := statement+`)`, ""
	if lock {
		sql = statement + ` FOR SHARE)`
	}
	if wait > 0 {
		timeout = pg.Millis(wait)
	}
	b.Queue(sql, consumer, timeout).QueryRow(func(row pgx.Row) error { return row.Scan(nil, watermark) })
}

// readResult reads the result that a claim has left out.
func readResult(ctx context.Context, db *pg.DB, id pg.ID) (result []byte, err error) {
	err = db.Do(ctx, func(b *pg.Batch) {
		b.Queue(`SELECT result FROM {schema}.task_keys WHERE id = $1::uuid`, id.Arg()).
			QueryRow(func(row pgx.Row) error { return row.Scan(&result) })
	})
	return result, err
}

// uncount takes back the duplicates that a claim has counted, for a message that
// will come again.
func uncount(b *pg.Batch, c *Claim) {
	b.Queue(`UPDATE {schema}.task_keys SET duplicates = duplicates - $2::int WHERE id = $1::uuid`, c.ID.Arg(), c.Copies)
}

// forgetKey removes an unfinished key, so that its caller can try again.
func forgetKey(b *pg.Batch, id pg.ID) {
	b.Queue(`DELETE FROM {schema}.task_keys WHERE id = $1::uuid AND outcome IS NULL`, id.Arg())
}
