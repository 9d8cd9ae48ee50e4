package task

import (
	"fmt"

	"github.com/semel/semel/internal/kit/text"
	"github.com/semel/semel/internal/message"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// handedOn records the messages with which a task that is being finished passes its key on.
func handedOn(b *pg.Batch, task pg.ID, handoffs []*message.Outgoing) {
	b.Queue(`UPDATE {schema}.task_keys SET handed_to = $2::text[], handed_subjects = ARRAY(SELECT DISTINCT unnest($3::text[])) WHERE id = $1::uuid`, task.Arg(),
		pg.ColumnOf(handoffs, func(m *message.Outgoing) string { return m.Identity.Hop }),
		pg.ColumnOf(handoffs, func(m *message.Outgoing) string { return text.Safe(m.Message.Subject) }))
}

// Finish is the ending of a claimed key.
type Finish struct {
	ID       pg.ID
	Ending   schema.Ending
	Attempts int
	Result   []byte
}

var finishKeys = pg.NewBulk(`
	UPDATE {schema}.task_keys k SET outcome = r.outcome, attempts = r.attempts, result = r.result, finished_at = now()
	FROM {rows} WHERE k.id = r.id`,
	pg.UUID("id", func(f Finish) pg.ID { return f.ID }),
	pg.Text("outcome", func(f Finish) string { return string(f.Ending) }),
	pg.Int("attempts", func(f Finish) int { return f.Attempts }),
	pg.Bytes("result", func(f Finish) []byte { return f.Result }))

// queueFinishes records how the keys ended.
func queueFinishes(b *pg.Batch, keys []Finish) {
	finishKeys.Queue(b, keys)
}

// finishKey has the key's id, ending, attempts and result in the four parameters from
// first on. The key's row is there, so the statement always updates; as an insert it
// needs no setting to go by index.
func finishKey(first int) string {
	return fmt.Sprintf(`INSERT INTO {schema}.task_keys (id, last_seen, consumer, scope, key, hop, root, parent)
		SELECT $%d::uuid, now(), '', '', '', '', '', '' WHERE `+sameTransaction+`
		ON CONFLICT (id) DO UPDATE SET outcome = $%d::text, attempts = $%d::int, result = $%d::bytea, finished_at = now()`,
		first, first+1, first+2, first+3)
}

var (
	finishAlone     = finishKey(1)
	finishAndAppend = message.AppendToLog.After(`WITH finished AS (` + finishKey(2) + `)`)
)

// quickClosing is Closing, Finish and Enqueue for the common case of one key. With
// no message, or one for the log, it is one statement.
func quickClosing(db *pg.DB, key Finish, outgoing []*message.Outgoing) *pg.Batch {
	b, args := db.NewBatch(), []any{key.ID.Arg(), string(key.Ending), int32(key.Attempts), key.Result}
	if len(outgoing) == 1 && outgoing[0].Logged() {
		finishAndAppend.Queue(b, outgoing, append([]any{outgoing[0].Place.Log}, args...)...)
		return b
	}
	b.Queue(finishAlone, args...)
	message.Enqueue(b, outgoing)
	return b
}
