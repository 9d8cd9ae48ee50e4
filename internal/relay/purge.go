package relay

import (
	"cmp"
	"context"
	"time"

	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/upkeep"
)

// DefaultKeepSent is for the senders that have no setting, if no relay has one either.
const DefaultKeepSent = 24 * time.Hour

// purge runs until ctx ends. A relay with no worker first records its setting, for all senders.
func (r *Relay) purge(ctx context.Context) {
	job, recorded := SentPurge(r.DB, cmp.Or(r.KeepSent, DefaultKeepSent)), r.InWorker
	deleteSome := job.Delete
	job.Delete = func(ctx context.Context, limit int) (int, error) {
		if !recorded {
			if err := SetKeep(ctx, r.DB, "", r.KeepSent); err != nil {
				return 0, err
			}
			recorded = true
		}
		return deleteSome(ctx, limit)
	}
	upkeep.Purger{DB: r.DB, Logger: r.Logger, Telemetry: r.Telemetry}.Run(ctx, job)
}

// SentPurge purges each sender's messages once they have been kept for as long as [SetKeep]
// says. keep only sets how often it looks.
func SentPurge(db *pg.DB, keep time.Duration) upkeep.Purge {
	places := map[time.Duration]*[len(sentTables)]purgePlace{}
	return upkeep.Purge{Name: "sent messages", Keep: keep, Growth: &db.Messages, Delete: func(ctx context.Context, limit int) (most int, err error) {
		keeps, err := readKeeps(ctx, db)
		for _, keep := range keeps {
			if places[keep] == nil {
				places[keep] = new([len(sentTables)]purgePlace)
			}
			for i, table := range sentTables {
				deleted, err := places[keep][i].purge(ctx, db, table, keep, limit)
				if err != nil {
					return 0, err
				}
				most = max(most, deleted)
			}
		}
		return most, err
	}}
}

// purgePlace is where the purge for one length of time goes on. Before it lie the messages
// of senders that keep theirs for longer, which every round would otherwise read again. So
// do a few that were sent long after they were written, for whose sake it goes back to the
// start as often as that takes a hundredth of the time.
type purgePlace struct{ from, rewindAt time.Time }

func (p *purgePlace) purge(ctx context.Context, db *pg.DB, table sentTable, keep time.Duration, limit int) (int, error) {
	start := time.Now()
	rewinds := start.After(p.rewindAt)
	if rewinds {
		p.from = time.Time{}
	}
	deleted, next, err := table.purge(ctx, db, keep, p.from, limit)
	if err != nil {
		return 0, err
	}
	if rewinds {
		p.rewindAt = start.Add(100 * time.Since(start))
	}
	p.from = next
	return deleted, nil
}
