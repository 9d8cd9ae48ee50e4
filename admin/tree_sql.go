package admin

import (
	"context"
	"encoding/binary"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// treeTask is a key in a tree: its task at one consumer and hop, or a child
// that was started and has not reached one.
type treeTask struct {
	Key, Parent, Consumer, Hop string
	State, Reason, Subject     string
}

// nodesOf reads the rows of task_keys that meet a condition, with the scope in $2.
// stuck and unfinished are for ordering.
func nodesOf(condition string) string {
	return `SELECT k.key, k.parent, k.consumer, k.hop,
			CASE WHEN k.outcome = 'abandoned' AND k.cancelled IS NOT NULL THEN 'cancelled' ELSE coalesce(k.outcome, p.state, 'held') END AS state,
			coalesce(p.reason, '') AS reason, coalesce(p.subject, k.subject, '') AS subject, p.stuck IS TRUE AS stuck, k.outcome IS NULL AS unfinished
		FROM (SELECT * FROM {schema}.task_keys WHERE scope = $2::text AND ` + condition + ` AND ` + schema.HasArrived + ` OFFSET 0) k
		LEFT JOIN LATERAL (SELECT ` + schema.TaskState + ` AS state, reason, subject, ` + schema.NeedsPerson + ` AS stuck
			FROM {schema}.task_pending WHERE id = k.id OFFSET 0) p ON true`
}

const nodeColumns = `key, parent, consumer, hop, state, reason, subject`

// readNodes reads a key's own tasks.
func readNodes(ctx context.Context, db *pg.DB, scope, key string, limit int) ([]treeTask, error) {
	return pg.Collect[treeTask](ctx, db, `SELECT `+nodeColumns+` FROM (`+nodesOf(schema.KeyRange("id", "$1::text")+` AND key = $1::text`)+`) n
		ORDER BY hop, consumer LIMIT $3::int`, key, scope, limit)
}

// childNodes reads up to limit rows of the children of the keys: first those
// that need a person, then the others that are unfinished. A child's handoffs
// have the child itself as their parent, so they come with its own children.
func childNodes(ctx context.Context, db *pg.DB, scope string, parents []string, limit int) ([]treeTask, error) {
	return pg.Collect[treeTask](ctx, db, `SELECT `+nodeColumns+` FROM (`+nodesOf(`parent = ANY ($1::text[]) AND parent <> ''`)+`
			UNION ALL SELECT child, key, '', '', 'queued', '', '', false, true FROM {schema}.journal_answers a
			WHERE key = ANY ($1::text[]) AND scope = $2::text AND kind = 'child' AND state = 'open' AND NOT EXISTS (
				SELECT FROM {schema}.task_keys k WHERE `+schema.KeyRange("k.id", "a.child")+`
					AND k.key = a.child AND k.scope = a.scope AND `+schema.HasArrived+` OFFSET 0)) n
		ORDER BY stuck DESC, unfinished DESC, key, hop, consumer LIMIT $3::int`, parents, scope, limit)
}

// underRoot selects the rows v of a view that descend from a root key, or have
// that key. A stored message names its root in a header. A record with no
// message is found through the inbox's row for its key.
func (c *conditions) underRoot(root string, hasEnvelope bool) {
	inInbox := `EXISTS (SELECT FROM {schema}.task_keys k WHERE ` + schema.KeyRange("k.id", "v.key") + `
		AND k.key = v.key AND k.scope = v.scope AND k.root = ?::text OFFSET 0)`
	if !hasEnvelope {
		c.add(true, `(v.key = ?::text OR `+inInbox+`)`, root)
		return
	}
	inHeader := `position(` + c.parameter(rootInEnvelope(root)) + `::bytea IN envelope) > 0`
	c.add(true, `(v.key = ?::text OR CASE WHEN envelope IS NULL THEN `+inInbox+` ELSE `+inHeader+` END)`, root)
}

// rootInEnvelope is the header that names a root, as a stored message has it.
func rootInEnvelope(root string) (header []byte) {
	for _, part := range []string{semel.HeaderRoot, root} {
		header = append(binary.AppendUvarint(header, uint64(len(part))), part...)
	}
	return header
}
