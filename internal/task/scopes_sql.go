package task

import (
	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/internal/journal"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// namedScopes is the most scopes that a refusal names.
const namedScopes = 10

// The queue's rows of requests are left out with their keys: a request is no task.
var scopesOfKey = `SELECT scope FROM {schema}.task_keys k WHERE ` + journal.IsHopOf("k.scope", "$1::text") + ` AND ` + schema.HasArrived + `
	UNION SELECT scope FROM {schema}.task_pending WHERE key = $1::text AND envelope IS NOT NULL
	UNION SELECT scope FROM {schema}.queued_intake WHERE key = $1::text
	UNION SELECT scope FROM {schema}.relay_unsent o WHERE key = $1::text ORDER BY 1 LIMIT $2::int`

// ReadForgottenScopes lists some of the scopes that have a task with the key, unless the empty scope is one of them.
func ReadForgottenScopes(b *pg.Batch, key string, scopes *[]string) {
	b.Queue(scopesOfKey, key, namedScopes).Query(func(rows pgx.Rows) error {
		found, err := pgx.CollectRows(rows, pgx.RowTo[string])
		if len(found) > 0 && found[0] != "" {
			*scopes = found
		}
		return err
	})
}
