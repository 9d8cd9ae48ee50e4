package schedule

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/internal/kit/text"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// Set adds a schedule or changes it, in tx or, if that is nil, in a transaction of its own.
func Set(ctx context.Context, db *pg.DB, tx pgx.Tx, d Definition, by Author) (s *Schedule, changed bool, err error) {
	if err := d.check(); err != nil {
		return nil, false, d.refuse(err)
	}
	err = db.In(ctx, tx, func(g pg.Guest) error {
		s, changed, err = set(ctx, g, d, by)
		return err
	})
	return s, changed, d.failed(err)
}

// set does not lock a schedule that is unchanged, since its ticks would wait for the transaction.
func set(ctx context.Context, g pg.Guest, d Definition, by Author) (s *Schedule, changed bool, err error) {
	for locked := false; ; locked = true {
		old, now, err := read(ctx, g, d.Address, locked)
		switch {
		case err != nil:
			return nil, false, err
		case old == nil:
			s = &Schedule{Definition: d}
			if err := s.startAfter(now); err != nil {
				return nil, false, err
			}
			added, err := insert(ctx, g, s)
			if err != nil {
				return nil, false, err
			}
			if added { // Otherwise another transaction has just added it.
				return s, true, by.audit(ctx, g, ActionSet, d.Address, d.String())
			}
		case old.equals(&d):
			return old, false, nil
		case locked:
			if s, err = old.changedTo(d, now); err != nil {
				return nil, false, err
			}
			if err := replace(ctx, g, s); err != nil {
				return nil, false, err
			}
			return s, true, by.audit(ctx, g, ActionSet, d.Address, describeChange(&old.Definition, &d))
		}
	}
}

// startAfter makes the first tick after now the next. If Postgres's clock has been put back,
// that is the first after the last.
func (s *Schedule) startAfter(now time.Time) error {
	if s.Last.After(now) {
		now = s.Last
	}
	s.earlier = nil
	t, err := s.timing()
	if err == nil {
		s.Next = t.after(now)
	}
	return err
}

// changedTo keeps the ticks that are owed, at the times that they had.
func (s *Schedule) changedTo(d Definition, now time.Time) (*Schedule, error) {
	changed := *s
	changed.Definition = d
	if s.ticksLike(&d) {
		return &changed, nil
	}
	if s.Next.After(now) {
		return &changed, changed.startAfter(now)
	}
	if _, err := s.timing(); err != nil { // Only the next of its ticks is known, and the new timing takes over from that.
		changed.earlier = nil
		return &changed, nil
	}
	changed.earlier = append(changed.earlier, formerTiming{Cron: s.Cron, Zone: s.Zone, Until: now})
	return &changed, nil
}

func describeChange(old, d *Definition) string {
	change := d.String()
	if was := old.String(); was != change {
		change += "; it was " + was
	}
	if !d.hasPayloadOf(old) {
		change += "; the payload is new"
	}
	return change
}

// Delete removes a schedule, with the ticks that it has not sent.
func Delete(ctx context.Context, db *pg.DB, tx pgx.Tx, a Address, by Author) (found bool, err error) {
	if err := a.check(); err != nil {
		return false, a.refuse(err)
	}
	err = db.In(ctx, tx, func(g pg.Guest) error {
		old, err := remove(ctx, g, a)
		if found = old != nil; err != nil || !found {
			return err
		}
		return by.audit(ctx, g, ActionDelete, a, "it was "+old.String()+", and its next tick "+formatTick(old.Next))
	})
	return found && err == nil, a.failed(err)
}

func (by Author) audit(ctx context.Context, g pg.Guest, action string, a Address, detail string) error {
	if by.Note != "" {
		detail += ": " + by.Note
	}
	return g.Send(ctx, func(b *pg.Batch) {
		schema.Audit(b, text.Safe(by.Actor), action, []schema.AuditRecord{{Target: a.id(), Scope: a.Scope, Key: a.Name, Detail: text.Safe(detail)}})
	})
}

func (a Address) id() pg.ID { return pg.HashID("semel/schedule/v1", a.Scope, a.Name) }
