package journal

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// readMemo returns a stored value, or nil. foreignTask is the task that asks, if the memo
// is under another identity than its own. The memo is then kept until that task ends.
func readMemo(ctx context.Context, db *pg.DB, id, foreignTask pg.ID) (value []byte, err error) {
	err = db.Do(ctx, func(b *pg.Batch) {
		if !foreignTask.IsZero() {
			b.Queue(`INSERT INTO {schema}.journal_memo_callers (memo, task)
				SELECT id, $2::uuid FROM {schema}.journal_memos WHERE id = $1::uuid FOR KEY SHARE ON CONFLICT DO NOTHING`, id.Arg(), foreignTask.Arg())
		}
		pg.Each(b.Queue(`SELECT value FROM {schema}.journal_memos WHERE id = $1::uuid`, id.Arg()),
			func(rows pgx.Rows) error { return rows.Scan(&value) })
	})
	return value, err
}

// NewMemo is a value to store.
type NewMemo struct {
	ID       pg.ID
	Identity semel.Identity
	Name     string
	Value    []byte
	// Question is as in Memo, and Request as in Caller.
	Question, Request []byte
	// Inside is the steps that a transaction is inside.
	Inside []pg.ID
	// Stored is the answer. It is false if the memo already had a value, which stands.
	Stored bool

	began      time.Time
	overlapped bool
	// lease, if set, must still be held when it is stored.
	lease schema.Lease
}

const insertMemos = `
	INSERT INTO {schema}.journal_memos (id, consumer, scope, key, hop, name, value, question, overlapped, request, took)
	SELECT id, $1::text, scope, key, hop, name, value, question, overlapped, request, took * interval '1 microsecond' FROM {rows}`

var (
	putMemos    = pg.NewBulk(insertMemos+` ON CONFLICT (id) DO NOTHING RETURNING id`, memoColumns...)
	putNewMemos = pg.NewBulk(insertMemos, memoColumns...)
)

var memoColumns = []pg.Column[*NewMemo]{
	pg.UUID("id", func(m *NewMemo) pg.ID { return m.ID }),
	pg.Text("scope", func(m *NewMemo) string { return m.Identity.Scope }),
	pg.Text("key", func(m *NewMemo) string { return m.Identity.Key }),
	pg.Text("hop", func(m *NewMemo) string { return m.Identity.Hop }),
	pg.Text("name", func(m *NewMemo) string { return m.Name }),
	pg.Bytes("value", func(m *NewMemo) []byte { return m.Value }),
	pg.Bytes("question", func(m *NewMemo) []byte { return m.Question }),
	pg.Bool("overlapped", func(m *NewMemo) bool { return m.overlapped }),
	pg.Bytes("request", func(m *NewMemo) []byte { return m.Request }),
	pg.Bigint("took", func(m *NewMemo) int64 { return time.Since(m.began).Microseconds() }),
}

// queueMemos stores each value unless its memo has one.
func queueMemos(b *pg.Batch, consumer string, memos []*NewMemo) {
	if len(memos) == 0 {
		return
	}
	b.DB.Records.Add(len(memos))
	pg.ReturnedIDs(putMemos.Queue(b, memos, consumer), func(stored map[pg.ID]bool) {
		for _, m := range memos {
			m.Stored = stored[m.ID]
		}
	})
}

// requireMemos stores each value, or fails the transaction.
func requireMemos(b *pg.Batch, consumer string, memos []*NewMemo) {
	if len(memos) > 0 {
		b.DB.Records.Add(len(memos))
		putNewMemos.Queue(b, memos, consumer)
	}
}

// codeMemoExists is the SQLSTATE with which requireNewMemo fails.
const codeMemoExists = "SM004"

// requireNewMemo stores a transaction's memo, or fails the transaction if another has.
func requireNewMemo(b *pg.Batch, consumer string, m *NewMemo) {
	b.DB.Records.Add(1)
	id := m.Identity
	b.Queue(`WITH stored AS (INSERT INTO {schema}.journal_memos (id, consumer, scope, key, hop, name, value, request, inside, took)
			VALUES ($1::uuid, $2::text, $3::text, $4::text, $5::text, $6::text, $7::bytea, $8::bytea, $9::text::uuid[], $10::interval)
			ON CONFLICT (id) DO NOTHING RETURNING id)
		SELECT CASE WHEN EXISTS (SELECT FROM stored) THEN true ELSE {schema}.fail('`+codeMemoExists+`') END`,
		m.ID.Arg(), consumer, id.Scope, id.Key, id.Hop, m.Name, m.Value, m.Request, idsAsText(m.Inside), time.Since(m.began))
}
