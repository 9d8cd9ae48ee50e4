package admin

import (
	"cmp"
	"context"
	"slices"

	"github.com/semel/semel/internal/kit/text"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// batchSize is the most targets that one transaction locks.
const batchSize = 100

const (
	skipGone    = "it is gone, or does not match the filter"
	skipChanged = "it has changed since it was listed; look at it again"
	skipBusy    = "a worker has it locked; try again"
	skipStopped = "the action stopped before it"
	skipUnsure  = "the action failed on it; the audit tells if it took effect"
)

// bulk is a request at work. It selects its targets once, and then takes them a
// batch at a time: lock, read again, judge again, write and audit, commit. So
// it acts only on what it selected, and only if that is still as it was.
type bulk[R record] struct {
	*Admin
	Request
	view   *view[R]
	refuse refusal[R]
	// describe names a record for a person, and says more for the audit.
	describe func(R) (what, detail string)
	write    func(b *pg.Batch, ids []pg.ID, records []R)
	// order and screen are optional. screen may skip targets of a batch, before
	// any lock is taken.
	order  func(a, b R) int
	screen func(context.Context, []*target[R]) error
	// study, if set, reads more into records before they are judged: under their locks, or in a dry run without.
	study func(*pg.Batch, []R)
	// vet, if set, says why the request's output does not suit a record, and foretell adds to a target what follows for it.
	vet      func(R) string
	foretell func(*Target, R)
	// prepare, which is optional too, runs before write, in its transaction.
	prepare func(context.Context, *pg.Tx, []R) error

	result Result
	// eligible is how many targets passed the first judgement.
	eligible int
}

type target[R record] struct {
	*Target
	record R
}

func (w *bulk[R]) run(ctx context.Context) (*Result, error) {
	todo, err := w.choose(ctx)
	if err != nil {
		return nil, err
	}
	if w.eligible = len(todo); w.eligible > 1 && len(w.Output) > 0 {
		return nil, invalid("an output belongs to one effect, and the filter selects %d", w.eligible)
	}
	if todo, err = w.vetted(todo); err != nil {
		return nil, err
	}
	done := 0
	for batch := range slices.Chunk(todo, batchSize) {
		if err != nil {
			skip(batch, skipStopped)
			continue
		}
		if err = w.step(ctx, batch); err == nil && w.Progress != nil {
			done += len(batch)
			w.Progress(done, w.eligible)
		}
	}
	for _, t := range w.result.Targets {
		if t.Skipped == "" {
			w.result.Applied++
		} else {
			w.result.Skipped++
		}
	}
	return &w.result, w.failed(ctx, string(w.Action), err)
}

// vetted refuses a request whose one target vet rejects. Among several, those are skipped.
func (w *bulk[R]) vetted(todo []*target[R]) ([]*target[R], error) {
	if w.vet == nil || w.outputToCome && len(todo) == 1 {
		return todo, nil
	}
	for _, t := range todo {
		if t.Skipped = w.vet(t.record); t.Skipped != "" && len(todo) == 1 {
			return nil, invalid("%s of key %q: %s", t.What, t.Key, t.Skipped)
		}
	}
	todo = slices.DeleteFunc(todo, func(t *target[R]) bool { return t.Skipped != "" })
	w.eligible = len(todo)
	return todo, nil
}

// choose fills in the result's targets, and returns those to act on.
func (w *bulk[R]) choose(ctx context.Context) (todo []*target[R], err error) {
	sel, versions, err := w.Filter.selection(w.Action.Kind())
	if err != nil {
		return nil, err
	}
	// A sweep over a consumer's parked tasks must not end those that wait in good health.
	sel.SkipWaiting = w.Action.Kind() == KindTask && !w.Filter.asksForWaiting()
	sel.SkipQueued = w.Action.Kind() == KindTask && !w.Filter.named() && w.Filter.State == ""
	sel.NoErrors = true // They are read under the locks, for the audit.
	if w.Preview != nil && sel.IDs == nil {
		sel.IDs = []pg.ID{} // The preview applied to nothing, and nil would select all.
	}
	if w.Action == Retry || w.Action == Drop {
		sel.StuckBefore = sel.Before
	}
	w.result = Result{Action: w.Action, DryRun: w.DryRun}
	var records []R
	asking, cancel := w.bounded(ctx, 1)
	defer cancel()
	w.result.At, err = w.db.Now(asking)
	if err == nil {
		selecting, cancel := w.bounded(ctx, selectionFactor)
		defer cancel()
		err = w.view.each(selecting, w.db, sel, func(r R) { records = append(records, r) })
	}
	if err != nil {
		return nil, w.failed(ctx, string(w.Action), err)
	}
	if w.order != nil {
		slices.SortFunc(records, w.order)
	}
	room := max(len(records), len(sel.IDs)) // todo points into the targets, so they must never move.
	if w.Preview != nil {
		room = max(room, len(w.Preview.Targets))
	}
	w.result.Targets = make([]Target, len(records), room)
	for i, record := range records {
		r, t := record.summary(), &w.result.Targets[i]
		*t = r.Target
		t.What, _ = w.describe(record)
		if t.Skipped = w.judge(record, versions[r.ID]); t.Skipped == "" {
			todo = append(todo, &target[R]{t, record})
			if w.foretell != nil {
				w.foretell(t, record)
			}
		}
		delete(versions, r.ID)
	}
	for _, id := range sel.IDs {
		if _, missing := versions[id]; missing {
			w.result.Targets = append(w.result.Targets, Target{Ref: id.String(), Skipped: skipGone})
		}
	}
	if w.Preview != nil {
		for _, t := range w.Preview.Targets {
			if t.Skipped != "" {
				w.result.Targets = append(w.result.Targets, t)
			}
		}
	}
	return todo, nil
}

func (w *bulk[R]) judge(record R, version string) string {
	why := w.refuse(w.Action, record)
	if why == "" && version != "" && version != record.summary().version() {
		return skipChanged
	}
	return why
}

func (w *bulk[R]) step(ctx context.Context, batch []*target[R]) error {
	if w.screen != nil {
		screening, cancel := w.bounded(ctx, 1)
		defer cancel()
		if err := w.screen(screening, batch); err != nil {
			skip(batch, skipStopped)
			return err
		}
		batch = slices.DeleteFunc(slices.Clone(batch), func(t *target[R]) bool { return t.Skipped != "" })
	}
	switch {
	case len(batch) == 0, w.DryRun && w.study == nil:
		return nil
	case w.DryRun:
		return w.preview(ctx, batch)
	}
	return w.settle(ctx, batch)
}

// preview judges a batch as commit would, by what study reads.
func (w *bulk[R]) preview(ctx context.Context, batch []*target[R]) error {
	ctx, cancel := w.bounded(ctx, 1)
	defer cancel()
	records := pg.ColumnOf(batch, func(t *target[R]) R { return t.record })
	if err := w.db.Do(ctx, func(b *pg.Batch) { w.study(b, records) }); err != nil {
		skip(batch, skipStopped)
		return err
	}
	for _, t := range batch {
		w.judgeAgain(t, t.record)
	}
	return nil
}

// judgeAgain takes a target's record as it is now.
func (w *bulk[R]) judgeAgain(t *target[R], record R) {
	if t.Skipped = w.judge(record, t.record.summary().version()); t.Skipped == "" {
		t.Rewind = record.summary().Rewind
		t.What, _ = w.describe(record)
	}
}

// settle halves a batch that meets a worker's lock, until the row is alone.
func (w *bulk[R]) settle(ctx context.Context, batch []*target[R]) error {
	err := w.commit(ctx, batch)
	switch {
	case err == nil:
		return nil
	case !pg.LockTimeout(err) && !pg.Collision(err):
		skip(batch, skipUnsure)
		return err
	case len(batch) == 1:
		skip(batch, skipBusy)
		return nil
	}
	half := len(batch) / 2
	if err := w.settle(ctx, batch[:half]); err != nil {
		skip(batch[half:], skipStopped)
		return err
	}
	return w.settle(ctx, batch[half:])
}

func (w *bulk[R]) commit(ctx context.Context, batch []*target[R]) error {
	ctx, cancel := w.bounded(ctx, 1)
	defer cancel()
	var sel selection
	for _, t := range batch {
		r := t.record.summary()
		if sel.IDs = append(sel.IDs, r.ID); w.Action == Republish {
			sel.CreatedAt = append(sel.CreatedAt, r.CreatedAt)
		}
	}
	tx, locked, err := w.view.lock(ctx, w.db, sel)
	if err != nil {
		return err
	}
	defer tx.End(ctx)
	if w.study != nil {
		b := w.db.NewBatch()
		w.study(b, locked)
		if err := tx.Send(ctx, b); err != nil {
			return err
		}
	}
	current := make(map[pg.ID]R, len(locked))
	for _, record := range locked {
		current[record.summary().ID] = record
	}
	var ids []pg.ID
	var records []R
	var audit []schema.AuditRecord
	for _, t := range batch {
		seen := t.record.summary()
		record, found := current[seen.ID]
		if t.Skipped = skipGone; found {
			w.judgeAgain(t, record)
		}
		if t.Skipped == "" {
			ids, records, audit = append(ids, seen.ID), append(records, record), append(audit, w.entry(record))
		}
	}
	if len(ids) == 0 {
		return nil
	}
	if w.prepare != nil {
		if err := w.prepare(ctx, tx, records); err != nil {
			return err
		}
	}
	b := w.db.NewBatch()
	w.write(b, ids, records)
	schema.Audit(b, text.Safe(w.Actor), string(w.Action), audit)
	return tx.Commit(ctx, b)
}

// summariesOf summarises the records that keep picks.
func summariesOf[R record](records []R, keep func(R) bool) (kept []summary) {
	for _, r := range records {
		if keep(r) {
			kept = append(kept, r.summary())
		}
	}
	return kept
}

// entry leaves the payload out, since the audit is never purged.
func (w *bulk[R]) entry(record R) schema.AuditRecord {
	r := record.summary()
	what, more := w.describe(record)
	detail := cmp.Or(what, "a request") + " was " + r.State
	if r.Reason != "" {
		detail += " (" + r.Reason + ")"
	}
	if detail += "; " + more; r.Error != "" {
		detail += "; error: " + text.Clip(r.Error, 300)
	}
	if w.Note != "" {
		detail += "; note: " + w.Note
	}
	return schema.AuditRecord{Target: r.ID, Consumer: r.Consumer, Scope: r.Scope, Key: r.Key, Parent: r.Parent, Detail: text.Safe(detail)}
}

func skip[R record](batch []*target[R], why string) {
	for _, t := range batch {
		t.Skipped, t.Rewind = cmp.Or(t.Skipped, why), nil
	}
}
