package task

import (
	"fmt"
	"regexp"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/internal/pg"
)

// planNode is a node of the output of EXPLAIN (ANALYZE, FORMAT JSON).
type planNode struct {
	CTE       string     `json:"CTE Name"`
	IndexCond string     `json:"Index Cond"`
	Filter    string     `json:"Filter"`
	Loops     float64    `json:"Actual Loops"`
	Plans     []planNode `json:"Plans"`
}

var searchesArray = regexp.MustCompile(`= ANY \(|&&`)

// rereads lists the nodes that go through all of a statement's keys once for each row.
func (n planNode) rereads() (found []string) {
	if n.Loops > 1 && (n.CTE != "" || searchesArray.MatchString(n.IndexCond)) || searchesArray.MatchString(n.Filter) {
		found = append(found, fmt.Sprintf("%s%s %s, in %.0f loops", n.CTE, n.IndexCond, n.Filter, n.Loops))
	}
	for _, child := range n.Plans {
		found = append(found, child.rereads()...)
	}
	return found
}

// The planner expects ten keys, however many there are, and so sees no harm in a plan that costs their square.
func TestPurgeCostsTheSameForEachKeyOfARound(t *testing.T) {
	const keys = 200
	for name, statistics := range map[string]string{"with no statistics": "SELECT", "analyzed": "ANALYZE"} {
		t.Run(name, func(t *testing.T) {
			r := newTables(t)
			r.Exec(`WITH t AS (SELECT gen_random_uuid() AS id, 'k' || n AS key FROM generate_series(1, $1::int) n),
				keys AS (INSERT INTO semel.task_keys (id, last_seen, finished_at, consumer, scope, key, hop, root, parent, outcome)
					SELECT id, now() - interval '1 day', now(), 'shop', '', key, '', '', '', 'done' FROM t),
				memos AS (INSERT INTO semel.journal_memos (id, consumer, scope, key, hop, name, value) SELECT id, 'shop', '', key, '', 'm', '' FROM t),
				failures AS (INSERT INTO semel.journal_failures (id, consumer, scope, key, hop, name, state, followers)
					SELECT id, 'shop', '', key, '', 'f', 'open', '{}' FROM t),
				waits AS (INSERT INTO semel.journal_waits (id, task, consumer, scope, key, hop, kind, name, answers)
					SELECT id, id, 'shop', '', key, '', 'signal', '', '{}' FROM t),
				logs AS (INSERT INTO semel.progress_logs (id, scope, key, tasks, first_seq, last_seq) SELECT id, '', key, ARRAY[id], 1, 1 FROM t),
				events AS (INSERT INTO semel.progress_events (log, seq, task, index, stream) SELECT id, 1, id, 0, 'text' FROM t)
				INSERT INTO semel.progress_steps (log, task, step, events) SELECT id, id, id, '' FROM t`, keys)
			r.Exec(statistics)

			var explained []struct {
				Plan planNode `json:"Plan"`
			}
			r.do(func(b *pg.Batch) {
				b.Queue(`EXPLAIN (ANALYZE, FORMAT JSON) `+deleteKeys, "shop", time.Hour, keys, pg.TimeArg(time.Time{}), pg.TimeArg(time.Time{}), false).
					QueryRow(func(row pgx.Row) error { return row.Scan(&explained) })
			})
			for _, node := range explained[0].Plan.rereads() {
				t.Errorf("the keys are read again for each row: %s", node)
			}
			for _, rows := range []string{
				"task_keys", "journal_memos", "journal_failures", "journal_waits", "progress_events", "progress_steps", "progress_logs WHERE tasks <> '{}'",
			} {
				if left := r.Count(`SELECT count(*) FROM semel.` + rows); left != 0 {
					t.Errorf("%d rows are left in %s", left, rows)
				}
			}
		})
	}
}
