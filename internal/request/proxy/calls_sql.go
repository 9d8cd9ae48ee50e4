package proxy

import (
	"context"
	"encoding/json"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/internal/journal"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// call is a record of the ledger that binds its key: it did or may have done
// something, or a person has given it up.
type call struct {
	id          pg.ID
	name, scope string
	state       journal.EffectState
	// encoded is the input as it is stored.
	encoded []byte
	input   input
}

func (c *call) erased() bool { return schema.IsErased(c.encoded) }

// findCalls returns the calls of a key under a name and under every default name, oldest first.
func findCalls(ctx context.Context, db *pg.DB, name, key, label string) (calls []*call, err error) {
	err = db.Do(ctx, func(b *pg.Batch) {
		pg.Each(b.Queue(`SELECT id, name, scope, state, input FROM {schema}.journal_effects
			WHERE key = $1::text AND label = $2::text AND (name = $3::text OR starts_with(name, $4::text))
				AND state <> 'failed' AND NOT (state = 'rejected' AND error = $5::text)
			ORDER BY created_at`, key, label, name, defaultPrefix, journal.Superseded), func(rows pgx.Rows) error {
			c := new(call)
			calls = append(calls, c)
			err := rows.Scan(&c.id, &c.name, &c.scope, &c.state, &c.encoded)
			_ = json.Unmarshal(c.encoded, &c.input) // What is erased or damaged matches no request.
			return err
		})
	})
	return calls, err
}

// fetchOutput returns the output of a call that is done.
func fetchOutput(ctx context.Context, db *pg.DB, id pg.ID) (output []byte, err error) {
	err = db.Do(ctx, func(b *pg.Batch) {
		b.Queue(`SELECT output FROM {schema}.journal_effects WHERE id = $1::uuid`, id.Arg()).
			QueryRow(func(row pgx.Row) error { return row.Scan(&output) })
	})
	return output, err
}
