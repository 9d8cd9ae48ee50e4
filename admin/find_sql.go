package admin

import (
	"context"
	"strings"
	"time"

	"github.com/semel/semel/internal/pg"
)

// keyMeant drops the space around a key that was pasted. A key may have such space, so
// it stays unless only the key without it is known.
func (a *Admin) keyMeant(ctx context.Context, key string) string {
	trimmed := strings.TrimSpace(key)
	if trimmed == key || trimmed == "" {
		return key
	}
	ctx, cancel := a.bounded(ctx, 1)
	defer cancel()
	known := func(key string) bool {
		rows, _ := pg.Collect[struct{ Known bool }](ctx, a.db, `SELECT EXISTS (SELECT FROM {schema}.task_keys WHERE `+withKey+`)
			OR EXISTS (SELECT FROM {schema}.task_pending WHERE key = $1::text) OR EXISTS (SELECT FROM {schema}.journal_effects WHERE key = $1::text)
			OR EXISTS (SELECT FROM {schema}.admin_audit WHERE key = $1::text) OR EXISTS (SELECT FROM {schema}.relay_unsent o WHERE key = $1::text)
			OR EXISTS (SELECT FROM `+queuedWithKey+`) OR EXISTS (SELECT FROM `+latestSent+` s WHERE key = $1::text)`, key)
		return len(rows) != 1 || rows[0].Known // After an error, which its caller will meet too, the key stays as it is.
	}
	if checkText("key", key) == nil && !known(key) && known(trimmed) {
		return trimmed
	}
	return key
}

func (a *Admin) filterMeant(ctx context.Context, f Filter) Filter {
	f.Key, f.Root = a.keyMeant(ctx, f.Key), a.keyMeant(ctx, f.Root)
	return f
}

// latestSent bounds a search of the sent messages, which have no index of keys.
const latestSent = `(SELECT scope, key, created_at FROM {schema}.relay_sent ORDER BY created_at DESC LIMIT 50000)`

// sentPlace leads to a sent message.
type sentPlace struct {
	Scope     string
	CreatedAt time.Time
}

// findSent looks for a key among the latest sent messages, and those that were created at a given time.
func findSent(ctx context.Context, db *pg.DB, key string, createdAt time.Time) ([]sentPlace, error) {
	return pg.Collect[sentPlace](ctx, db, `SELECT scope, created_at FROM `+latestSent+` s WHERE key = $1::text
		UNION SELECT scope, created_at FROM {schema}.relay_sent WHERE created_at = $2::timestamptz AND key = $1::text LIMIT $3::int`, key, pg.TimeArg(createdAt), maxPart)
}

// startedChild is a child as its parent started it.
type startedChild struct{ Key, Name, Subject string }

// readStarted reads how some children of the keys were started. Those that a task only emitted are not among them.
func readStarted(ctx context.Context, db *pg.DB, scope string, parents, children []string) (map[string]startedChild, error) {
	rows, err := pg.Collect[startedChild](ctx, db, `SELECT child, name, coalesce(subject, '') FROM {schema}.journal_answers
		WHERE key = ANY ($1::text[]) AND scope = $2::text AND kind = 'child' AND child = ANY ($3::text[])`, parents, scope, children)
	byKey := make(map[string]startedChild, len(rows))
	for _, row := range rows {
		byKey[row.Key] = row
	}
	return byKey, err
}
