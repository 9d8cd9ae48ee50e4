package journal

import (
	"context"

	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// forgetting deletes a task's memos, and releases its failures, from the time in the WITH query named since.
const forgetting = `
	memos AS (DELETE FROM {schema}.journal_memos WHERE ` + ofTask + ` AND inside IS NULL
		AND created_at + interval '0' >= (SELECT at FROM since) AND id <> ALL ($5::uuid[]) RETURNING id),
	failures AS (UPDATE {schema}.journal_failures SET state = 'released' WHERE ` + ofTask + ` AND state = 'open'
		AND created_at + interval '0' >= (SELECT at FROM since) RETURNING id)
	SELECT id FROM memos UNION ALL SELECT id FROM failures`

// forgetFrom forgets a memo and what came after it, except the memos to keep. It does nothing if a
// call, a transaction or a wait came after it, unless that call did nothing. It returns what it has forgotten.
func forgetFrom(ctx context.Context, db *pg.DB, h Holder, memo pg.ID, keep []pg.ID) (forgotten map[pg.ID]bool, err error) {
	id := h.Identity
	err = db.Do(ctx, func(b *pg.Batch) {
		schema.FenceLeases(b, h.LeaseLength, h.Lease)
		pg.ReturnedIDs(b.Queue(`WITH since AS (SELECT created_at AS at FROM {schema}.journal_memos m WHERE id = $6::uuid
				AND NOT EXISTS (SELECT FROM {schema}.journal_effects WHERE updated_at >= m.created_at AND state || '' NOT IN ('failed', 'rejected')
					AND id = ANY (ARRAY(SELECT id FROM {schema}.journal_effects WHERE key = $1::text AND scope = $2::text)
						|| ARRAY(SELECT effect FROM {schema}.journal_effect_callers WHERE task = $7::uuid)))
				AND NOT EXISTS (SELECT FROM {schema}.journal_memos WHERE `+ofTask+` AND inside IS NOT NULL AND created_at + interval '0' >= m.created_at)
				AND NOT EXISTS (SELECT FROM {schema}.journal_waits WHERE key = $1::text AND task = $7::uuid AND created_at + interval '0' >= m.created_at)),`+forgetting,
			id.Key, id.Scope, h.Consumer, id.Hop, pg.IDArgs(keep), memo.Arg(), h.Lease.ID.Arg()), func(ids map[pg.ID]bool) { forgotten = ids })
	})
	return forgotten, err
}

func forgetAll(ctx context.Context, db *pg.DB, h Holder) error {
	id := h.Identity
	return db.Do(ctx, func(b *pg.Batch) {
		schema.FenceLeases(b, h.LeaseLength, h.Lease)
		b.Queue(`WITH since AS (SELECT '-infinity'::timestamptz AS at),`+forgetting, id.Key, id.Scope, h.Consumer, id.Hop, pg.IDArgs(nil))
	})
}
