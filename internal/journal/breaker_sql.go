package journal

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/internal/pg"
)

// Breaker pauses an effect after a run of unknown outcomes, in all scopes: it is about the provider.
type Breaker struct {
	Paused bool
	Length time.Duration
	// Left is the time until a trial call may be made.
	Left time.Duration
}

func readBreaker(b *pg.Batch, name string, p *Breaker) {
	pg.Each(b.Queue(`SELECT true, length, until - clock_timestamp() FROM {schema}.journal_breakers WHERE name = $1::text AND until IS NOT NULL`, name),
		func(rows pgx.Rows) error { return rows.Scan(&p.Paused, &p.Length, &p.Left) })
}

// startTrial lets one caller through a pause that has run out, and keeps the
// others waiting for as long as its call may take.
func startTrial(ctx context.Context, db *pg.DB, name string, timeout time.Duration) (won bool, err error) {
	err = db.Do(ctx, func(b *pg.Batch) {
		b.Queue(`UPDATE {schema}.journal_breakers SET until = clock_timestamp() + $2::interval WHERE name = $1::text AND until <= clock_timestamp()`,
			name, timeout).Exec(pg.Affected(&won))
	})
	return won, err
}

// Health is what one call says about its provider. The zero value says nothing.
type Health struct {
	Name string
	// State is how the call ended: done, rejected, failed or unknown.
	State EffectState
	Trial bool
	// PauseAfter is how many distinct calls with unknown outcomes in a row start a pause.
	PauseAfter int
}

// noteCall counts each call once, so that one which its provider fails again and
// again pauses no others.
func noteCall(b *pg.Batch, call pg.ID, h Health) {
	switch {
	case h.State == EffectDone || h.State == EffectRejected:
		b.Queue(`DELETE FROM {schema}.journal_breakers WHERE name = $1::text`, h.Name)
	case h.State == EffectFailed && h.Trial:
		b.Queue(`UPDATE {schema}.journal_breakers SET until = clock_timestamp() + length WHERE name = $1::text`, h.Name)
	case h.State == EffectFailed:
		b.Queue(`DELETE FROM {schema}.journal_breakers WHERE name = $1::text AND until IS NULL`, h.Name)
	case h.State == EffectUnknown && h.Trial:
		b.Queue(`UPDATE {schema}.journal_breakers SET unknowns = unknowns + 1, length = least(length * 2, '1 min'),
			until = clock_timestamp() + least(length * 2, '1 min') WHERE name = $1::text`, h.Name)
	case h.State == EffectUnknown:
		b.Queue(`INSERT INTO {schema}.journal_breakers AS p (name, unknowns, length, until, calls)
			VALUES ($1::text, 1, '1 s', CASE WHEN $2::int <= 1 THEN clock_timestamp() + '1 s' END, ARRAY[$3::uuid])
			ON CONFLICT (name) DO UPDATE SET unknowns = p.unknowns + 1, calls = (excluded.calls || p.calls)[:$2::int],
				until = coalesce(p.until, CASE WHEN p.unknowns + 1 >= $2::int THEN clock_timestamp() + p.length END)
			WHERE NOT coalesce(p.calls @> excluded.calls, false)`, h.Name, h.PauseAfter, call.Arg())
	}
}
