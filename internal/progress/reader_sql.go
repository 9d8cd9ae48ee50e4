package progress

import (
	"context"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// A page ends with the row that takes it to pageBytes.
const (
	pageRows  = 512
	pageBytes = 128 << 10
)

// numbered tells the answers of a shared statement apart.
type numbered[T any] struct {
	n    int
	item T
}

func number[T any](items []T) []numbered[T] {
	all := make([]numbered[T], len(items))
	for i, item := range items {
		all[i] = numbered[T]{i, item}
	}
	return all
}

var selectPages = pg.NewBulk(`SELECT r.n, l.continues, l.epoch, coalesce(e.seq, 0), coalesce(e.stream, ''), coalesce(e.index, 0), e.value FROM {rows},
	LATERAL (SELECT epoch, epoch = r.epoch AND (r.seq BETWEEN first_seq AND last_seq OR r.seq <@ ANY (earlier)) AS continues
		FROM {schema}.progress_logs WHERE id = r.log OFFSET 0) l
	LEFT JOIN LATERAL (SELECT * FROM (
			SELECT seq, stream, index, value, sum(octet_length(value)) OVER (ORDER BY seq ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) AS bytes_before
			FROM {schema}.progress_events WHERE log = r.log AND seq > CASE WHEN l.continues THEN r.seq ELSE 0 END ORDER BY seq LIMIT $1::int) next
		WHERE coalesce(bytes_before, 0) < $2::int OFFSET 0) e ON true`,
	pg.Int("n", func(p numbered[*page]) int { return p.n }),
	pg.UUID("log", func(p numbered[*page]) pg.ID { return p.item.log }),
	pg.Int("epoch", func(p numbered[*page]) int { return p.item.from.Epoch }),
	pg.Bigint("seq", func(p numbered[*page]) int64 { return p.item.from.Seq }))

func readPages(ctx context.Context, db *pg.DB, pages []*page) error {
	return db.Do(ctx, func(b *pg.Batch) {
		pg.Each(selectPages.Queue(b, number(pages), pageRows, pageBytes), func(rows pgx.Rows) error {
			var n int
			var continues bool
			var row Row
			if err := rows.Scan(&n, &continues, &row.Epoch, &row.Seq, &row.Stream, &row.Index, &row.Value); err != nil {
				return err
			}
			if pages[n].continues = continues; row.Seq != 0 {
				pages[n].rows = append(pages[n].rows, row)
			}
			return nil
		})
	})
}

// marks changes when a key's log does, and when its state may have.
type marks struct{ log, state string }

// A running task's row is marked by its token, since each renewal writes it anew.
var selectMarks = pg.NewBulk(`SELECT r.n, coalesce((SELECT epoch || ' ' || last_seq FROM {schema}.progress_logs WHERE id = r.log), ''),
		concat(ARRAY(SELECT xmin FROM {schema}.task_keys WHERE id BETWEEN r.low AND r.high AND key = r.key AND scope = r.scope),
			ARRAY(SELECT coalesce(token::text, xmin::text) FROM {schema}.task_pending WHERE key = r.key AND scope || '' = r.scope))
	FROM {rows}`,
	pg.Int("n", func(w numbered[*watch]) int { return w.n }),
	pg.UUID("log", func(w numbered[*watch]) pg.ID { return w.item.log }),
	pg.Text("scope", func(w numbered[*watch]) string { return w.item.scope }),
	pg.Text("key", func(w numbered[*watch]) string { return w.item.key }),
	pg.UUID("low", func(w numbered[*watch]) pg.ID { return w.item.low }),
	pg.UUID("high", func(w numbered[*watch]) pg.ID { return w.item.high }))

// idRange has the ids of all the tasks of a key.
func idRange(key string) (low, high pg.ID) {
	id := schema.TaskID("", semel.Identity{Key: key})
	for i := range id {
		if low[i], high[i] = id[i], id[i]; i >= schema.KeyPrefix {
			low[i], high[i] = 0, 0xff
		}
	}
	return low, high
}

// poll reads the marks of some keys and, if asked, which logs have just been written to after a silence.
func poll(ctx context.Context, db *pg.DB, watches []*watch, withWoken bool) (found []marks, woken map[pg.ID]bool, err error) {
	found = make([]marks, len(watches))
	err = db.Do(ctx, func(b *pg.Batch) {
		if len(watches) > 0 {
			pg.Each(selectMarks.Queue(b, number(watches)), func(rows pgx.Rows) error {
				var n int
				var m marks
				err := rows.Scan(&n, &m.log, &m.state)
				found[n] = m
				return err
			})
		}
		if withWoken {
			pg.ReturnedIDs(b.Queue(`SELECT id FROM {schema}.progress_logs WHERE woke_at > now() - $1::interval`, silence),
				func(ids map[pg.ID]bool) { woken = ids })
		}
	})
	return found, woken, err
}
