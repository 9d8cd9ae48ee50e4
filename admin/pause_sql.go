package admin

import (
	"context"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
	"github.com/semel/semel/internal/schema/pause"
)

// writePause pauses or resumes, and audits that if it changes anything.
func writePause(ctx context.Context, db *pg.DB, action string, p pause.Pause) (changed bool, err error) {
	entry := schema.AuditRecord{Target: pg.NewToken(), Consumer: p.Consumer, Detail: p.String()}
	if p.Kind == pause.Scope {
		entry.Scope = p.Name
	}
	if p.Note != "" {
		entry.Detail += ": " + p.Note
	}
	err = db.In(ctx, nil, func(g pg.Guest) error {
		err := g.Send(ctx, func(b *pg.Batch) {
			if action == auditPause {
				pause.Add(b, p, &changed)
			} else {
				pause.Remove(b, p.Target, &changed)
			}
		})
		if err != nil || !changed {
			return err
		}
		return g.Send(ctx, func(b *pg.Batch) { schema.Audit(b, p.Actor, action, []schema.AuditRecord{entry}) })
	})
	return changed, err
}

func readNames(ctx context.Context, db *pg.DB, statement string, args ...any) ([]string, error) {
	return scanAll(ctx, db, func(rows pgx.Rows, name *string) error { return rows.Scan(name) }, statement, args...)
}

// readEffectNames returns the target's effect if it has a record, and otherwise all that have. No index has
// the names, so it reads every record only for a name that is rare or wrong.
func readEffectNames(ctx context.Context, db *pg.DB, t pause.Target) ([]string, error) {
	const records = `FROM {schema}.journal_effects WHERE $1::text IN ('', consumer)`
	names, err := readNames(ctx, db, `SELECT name `+records+` AND name = $2::text LIMIT 1`, t.Consumer, t.Name)
	if err != nil || len(names) > 0 {
		return names, err
	}
	return readNames(ctx, db, `SELECT DISTINCT name `+records+` ORDER BY name`, t.Consumer)
}

func readHandledSubjects(ctx context.Context, db *pg.DB, consumer string) ([]string, error) {
	return readNames(ctx, db, `SELECT subject FROM {schema}.task_routes WHERE consumer = $1::text AND dropped_at IS NULL ORDER BY subject`, consumer)
}

// readBreakers lists the effects that a run of unknown outcomes has paused.
func readBreakers(ctx context.Context, db *pg.DB) ([]Pause, error) {
	return scanAll(ctx, db, func(rows pgx.Rows, p *Pause) error { return rows.Scan(&p.Name, &p.Unknowns, &p.Until) },
		`SELECT name, unknowns, until FROM {schema}.journal_breakers WHERE until IS NOT NULL ORDER BY name`)
}
