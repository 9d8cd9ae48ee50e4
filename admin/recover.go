package admin

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/semel/semel/internal/recovery"
	"github.com/semel/semel/internal/schema"
)

// Loss says that Postgres has lost commits of a consumer, through a restore or a
// failover. It is reported until [Admin.Recover].
type Loss struct {
	Consumer string `json:"consumer"`
	// SurvivedAt is a time up to which nothing was lost. It is zero if none is known.
	SurvivedAt time.Time `json:"survived_at,omitzero"`
	// NoticedAt is when a worker found the loss. It is zero if none has run since.
	NoticedAt time.Time `json:"noticed_at,omitzero"`
}

// RecoverRequest is the settings of [Admin.Recover].
type RecoverRequest struct {
	// Actor is who acts, for the audit. It is required unless DryRun is set.
	Actor string
	// Note is why, for the audit.
	Note string
	// DryRun returns what would be done, and changes nothing.
	DryRun bool
	// NoRewind marks the losses as dealt with, and has nothing delivered again.
	NoRewind bool
	// Preview, unless nil, is the result of a dry run. Other consumers are then left alone,
	// and one whose recovery would now differ from it is refused.
	Preview []Recovery
}

// Recovery is what was done about one consumer's loss.
type Recovery struct {
	Loss
	// From is the first stream sequence that is delivered again, or 0 for none.
	From uint64 `json:"from"`
	// Shortfall says what could not be brought back, if that is known.
	Shortfall string `json:"shortfall,omitempty"`
}

// equals leaves out NoticedAt, which the recovery itself may set.
func (r Recovery) equals(other Recovery) bool {
	return r.Consumer == other.Consumer && r.SurvivedAt.Equal(other.SurvivedAt) && r.From == other.From && r.Shortfall == other.Shortfall
}

// Recover deals with each [Loss]: it has the broker deliver again the tasks whose
// commits Postgres has lost, and then the loss is no longer reported. Workers may be
// running. If some consumers fail, it returns the others with the error, and can be
// called again.
func (a *Admin) Recover(ctx context.Context, r RecoverRequest) ([]Recovery, error) {
	if a.js == nil {
		return nil, invalid("recover has to rewind durables, and no broker is configured")
	}
	if strings.TrimSpace(r.Actor) == "" && !r.DryRun {
		return nil, invalid("recover needs an actor, for the audit")
	}
	if err := errors.Join(checkText("actor", r.Actor), checkText("note", r.Note)); err != nil {
		return nil, err
	}
	sites, err := a.sites(ctx)
	if err != nil {
		return nil, a.failed(ctx, "recover", err)
	}
	done := []Recovery{}
	var failures []error
	for _, site := range sites {
		if r.Preview != nil && !slices.ContainsFunc(r.Preview, func(shown Recovery) bool { return shown.Consumer == site.Name }) {
			continue
		}
		switch recovered, err := a.recoverSite(ctx, site, r); {
		case err != nil:
			failures = append(failures, a.failed(ctx, "recover consumer "+site.Name, err))
		case recovered != nil:
			done = append(done, *recovered)
		}
	}
	return done, errors.Join(failures...)
}

// recoverSite returns nil for a consumer that has lost nothing.
func (a *Admin) recoverSite(ctx context.Context, site recovery.Site, r RecoverRequest) (*Recovery, error) {
	reading, err := site.Compare(ctx)
	if err == nil && reading.Behind && !r.DryRun { // Workers must know of the loss before they get its tasks.
		reading.Behind = false
		reading.Timeline, err = site.Record(ctx)
	}
	if err != nil {
		return nil, err
	}
	open := openLosses(site.Name, reading)
	if len(open) == 0 {
		return nil, nil
	}
	plan, err := site.Plan(ctx, open[0])
	lacking := plan.Shortfall != "" || err != nil
	if r.NoRewind {
		plan = recovery.Plan{}
	} else if err != nil {
		return nil, err
	}
	recovered := &Recovery{Loss: lossOf(open[0]), From: plan.From, Shortfall: plan.Shortfall}
	if r.Preview != nil && !slices.ContainsFunc(r.Preview, recovered.equals) {
		return nil, errors.New("its loss has changed since the preview, so it was left alone; look at it again")
	}
	if r.DryRun {
		return recovered, nil
	}
	if err := site.Rewind(ctx, plan); err != nil {
		return nil, fmt.Errorf("rewind durable %s: %w", site.Durable, err)
	}
	detail := "not rewound"
	if plan.From > 0 {
		detail = fmt.Sprint("rewound to sequence ", plan.From)
	}
	if r.Note != "" {
		detail += "; " + r.Note
	}
	return recovered, recovery.MarkRecovered(ctx, a.db, open[len(open)-1], plan.From, lacking, r.Actor, detail)
}

func (a *Admin) sites(ctx context.Context) ([]recovery.Site, error) {
	consumers, err := schema.ReadConsumers(ctx, a.db)
	var sites []recovery.Site
	for _, c := range consumers {
		if c.Stream != "" {
			sites = append(sites, recovery.Site{DB: a.db, JetStream: a.js, Consumer: c})
		}
	}
	return sites, err
}

// openLosses lists a consumer's losses that wait for an operator, the oldest first.
func openLosses(consumer string, reading recovery.Reading) []recovery.Loss {
	open := slices.DeleteFunc(slices.Clone(reading.Losses), func(l recovery.Loss) bool { return l.Recovered || l.Consumer != consumer })
	if reading.Behind {
		open = append(open, recovery.Loss{Consumer: consumer, SurvivedAt: reading.BeatAt, AckedThrough: reading.AckedThrough})
	}
	return open
}

func lossOf(l recovery.Loss) Loss {
	return Loss{Consumer: l.Consumer, SurvivedAt: l.SurvivedAt, NoticedAt: l.NoticedAt}
}

// findLosses returns the losses on record, and those that the mirrors show. It also
// names the consumers for which a loss would not show.
func (a *Admin) findLosses(ctx context.Context) (losses []Loss, unwatched []string, err error) {
	sites, err := a.sites(ctx)
	if err != nil {
		return nil, nil, err
	}
	askBroker := a.js != nil
	for _, site := range sites {
		var reading recovery.Reading
		if askBroker {
			err = a.askBroker(ctx, func(ctx context.Context) (err error) {
				reading, err = site.Compare(ctx)
				return err
			})
			askBroker = !errors.Is(err, context.DeadlineExceeded) && !errors.Is(err, errNotConnected) // One wait for a silent broker is enough.
		}
		if !askBroker || errors.Is(err, recovery.ErrMirror) {
			reading.Timeline, err = recovery.LoadTimeline(ctx, a.db, site.Name)
		}
		if err != nil {
			return nil, nil, err
		}
		if open := openLosses(site.Name, reading); len(open) > 0 {
			losses = append(losses, lossOf(open[0]))
		}
		if !reading.Mirrored {
			unwatched = append(unwatched, site.Name)
		}
	}
	return losses, unwatched, nil
}

func (d *doctor) examineLosses(ctx context.Context) error {
	losses, unwatched, err := d.findLosses(ctx)
	if err != nil {
		return err
	}
	var faults []fault
	for _, l := range losses {
		since := "since before its first beat"
		if !l.SurvivedAt.IsZero() {
			since = "from after " + l.SurvivedAt.UTC().Format(time.RFC3339)
		}
		faults = append(faults, fault{true, Problem, "lost_commits",
			fmt.Sprintf("it has lost commits of consumer %s %s, so tasks that were acked may be gone", l.Consumer, since), "Run `semel recover`."})
	}
	well := "it has lost no commits"
	if len(unwatched) > 0 {
		well = "no loss of commits is on record, but no mirror of a beat could be read for " + strings.Join(unwatched, ", ")
	}
	d.report("lost_commits", "Postgres", well, faults...)
	return nil
}
