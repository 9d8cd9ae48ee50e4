package progress

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/semel/semel/internal/pg"
)

const (
	// flushEvery is the least time between two flushes of a run, unless it waits for one.
	flushEvery = 100 * time.Millisecond
	// Flushes start on multiples of beat, so that those of many tasks share a commit.
	beat = 20 * time.Millisecond
	// retryAfter is the time from a flush that has failed to the next.
	retryAfter = time.Second
	// mostConflicts is how often a flush gives way to the other tasks of its key.
	mostConflicts = 20
)

var errLeaseLost = errors.New("the task's lease was lost")

// storedLog is what a writer knows of its key's log.
type storedLog struct {
	loaded bool
	// inDoubt is set after a flush that may yet commit. The next shuts it out, even with nothing to store.
	inDoubt bool
	// last is the log's last number. The run numbers its rows from next, in the span that starts at first.
	first, last, next int64
	// own has the values of the task's streams, and others the names that other tasks have taken.
	own    Streams
	others map[string]bool
}

// flush is one writer's change to its log. It commits only if the log still ends at known.
type flush struct {
	task               *Task
	log                pg.ID
	known, first, last int64
	// rows has the resets, and then the events.
	rows   []Row
	resets int
	steps  []*keptStep
}

// flushSoon needs the writer's lock.
func (w *Writer) flushSoon() {
	if w.timer != nil || w.closed || w.lost {
		return
	}
	wait := max(time.Until(w.notBefore), 0)
	toBeat := beat - time.Duration(time.Now().Add(wait).UnixNano())%beat
	w.timer = time.AfterFunc(wait+toBeat, w.flushInBackground)
}

func (w *Writer) flushInBackground() {
	w.flushing.Lock()
	defer w.flushing.Unlock()
	w.mu.Lock()
	closed := w.closed
	w.timer, w.notBefore = nil, time.Now().Add(flushEvery-beat)
	w.mu.Unlock()
	if closed {
		return
	}
	err := w.flush(context.Background(), false)
	if err == nil || w.task.Stopped() {
		return
	}
	w.store.Logger.Warn("semel: progress could not be stored, and is tried again", "key", w.task.Identity.Key, "error", err)
	w.mu.Lock()
	defer w.mu.Unlock()
	w.notBefore = time.Now().Add(retryAfter)
	w.flushSoon()
}

// Close refuses further events, and stores those that the run has. If the run is whole, because
// it is about to commit or to wait, the stored events that it has not come to are cut off.
func (w *Writer) Close(ctx context.Context, whole bool) error {
	if w == nil {
		return nil
	}
	w.mu.Lock()
	w.closed = true
	if w.timer != nil {
		w.timer.Stop()
	}
	silent := len(w.streams) == 0 && len(w.steps.unstored) == 0
	known := w.steps.known
	w.mu.Unlock()

	w.flushing.Lock()
	nothingToCut := !whole || known && w.stored.own == nil
	w.flushing.Unlock()
	if silent && nothingToCut {
		return nil
	}
	return w.flushNow(ctx, whole)
}

func (w *Writer) flushNow(ctx context.Context, whole bool) error {
	w.flushing.Lock()
	defer w.flushing.Unlock()
	err := w.flush(ctx, whole)
	if err != nil && !errors.Is(err, errLeaseLost) {
		err = w.flush(ctx, whole) // The connection may have been a dead one.
	}
	return err
}

// flush needs w.flushing.
func (w *Writer) flush(ctx context.Context, whole bool) (err error) {
	for range mostConflicts {
		if err = w.flushOnce(ctx, whole); pg.Code(err) != codeLogMoved {
			break
		}
	}
	return err
}

func (w *Writer) flushOnce(ctx context.Context, whole bool) error {
	if err := w.load(ctx); err != nil {
		return err
	}
	f, err := w.plan(whole)
	if f == nil {
		return err
	}
	if err := w.store.send(ctx, f); err != nil {
		return w.failed(err)
	}
	w.stored.apply(f)
	w.store.Telemetry.CountProgress(ctx, "stored", len(f.rows)-f.resets)
	w.store.Telemetry.CountProgress(ctx, "reset", f.resets)
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, step := range f.steps {
		if w.steps.unstored[step.id] == step {
			delete(w.steps.unstored, step.id)
		}
	}
	return nil
}

func (w *Writer) failed(err error) error {
	if pg.Code(err) != pg.CodeLeaseLost {
		w.stored.loaded, w.stored.inDoubt = false, true
		return fmt.Errorf("store progress: %w", err)
	}
	w.mu.Lock()
	w.lost = true
	w.mu.Unlock()
	w.task.LoseLease()
	return errLeaseLost
}

// send commits a flush with those that wait beside it. If that fails, each is sent alone,
// which is safe since none can commit twice.
func (s *Store) send(ctx context.Context, f *flush) error {
	send := func(all []*flush) error {
		ctx, cancel := s.Borrow(ctx)
		defer cancel()
		return storeFlushes(ctx, s.DB, s.LeaseLength, all)
	}
	size := 0
	for _, row := range f.rows {
		size += len(row.Value)
	}
	for _, step := range f.steps {
		size += len(step.events)
	}
	shared, err := s.flushes.Do(pg.GatheredWrite[*flush]{Item: f, Row: f.log, Bytes: size}, send)
	if shared && err != nil {
		return send([]*flush{f})
	}
	return err
}

// load reads the log, unless the writer knows it. It needs w.flushing.
func (w *Writer) load(ctx context.Context) error {
	if w.stored.loaded {
		return nil
	}
	ctx, cancel := w.store.Borrow(ctx)
	defer cancel()
	log, kept, err := loadLog(ctx, w.store.DB, &w.task)
	if err != nil {
		return fmt.Errorf("read progress: %w", err)
	}
	// A span for each flush would make the row of a key with two writers grow without end.
	if movedOn := w.stored.last != 0 && log.last > w.stored.last; movedOn {
		log.next = log.last + 1
	} else {
		log.first = log.next
	}
	log.loaded, log.inDoubt = true, w.stored.inDoubt
	w.stored = log

	w.mu.Lock()
	defer w.mu.Unlock()
	for id, events := range w.steps.kept { // Postgres may have lost some.
		if !bytes.Equal(kept[id], events) {
			if w.steps.unstored == nil {
				w.steps.unstored = map[pg.ID]*keptStep{}
			}
			kept[id], w.steps.unstored[id] = events, &keptStep{id, events}
		}
	}
	w.steps.kept, w.steps.known = kept, true
	for _, s := range w.streams {
		s.agreed = 0
		if log.others[s.shownAs] {
			s.shownAs = ""
		}
	}
	return nil
}

// plan returns what brings the log in line with the run, or nil if it is.
func (w *Writer) plan(whole bool) (*flush, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.lost {
		return nil, errLeaseLost
	}
	var resets, events []Row
	shown := w.nameStreams()
	for name, s := range shown {
		stored := w.stored.own[name]
		for s.agreed < min(len(stored), len(s.entries)) && bytes.Equal(stored[s.agreed], s.entries[s.agreed].value) {
			s.agreed++
		}
		if s.agreed < len(stored) && (whole || s.agreed < len(s.entries)) {
			resets = append(resets, Row{Stream: name, Index: s.agreed})
		}
		for i, e := range s.entries[s.agreed:] {
			events = append(events, Row{Cursor: Cursor{Seq: int64(e.serial)}, Stream: name, Index: s.agreed + i, Value: e.value})
		}
	}
	for name, stored := range w.stored.own {
		if whole && shown[name] == nil && len(stored) > 0 {
			resets = append(resets, Row{Stream: name})
		}
	}
	if len(resets)+len(events)+len(w.steps.unstored) == 0 && !w.stored.inDoubt {
		return nil, nil
	}
	slices.SortFunc(events, bySeq) // The order in which they were written.
	f := &flush{
		task: &w.task, log: w.task.log(), known: w.stored.last, first: w.stored.first,
		rows: append(resets, events...), resets: len(resets), steps: slices.Collect(maps.Values(w.steps.unstored)),
	}
	for i := range f.rows {
		f.rows[i].Seq = w.stored.next + int64(i)
	}
	f.last = w.stored.next + int64(max(len(f.rows)-1, 0))
	return f, nil
}

func bySeq(a, b Row) int { return cmp.Compare(a.Seq, b.Seq) }

func (t *Task) log() pg.ID { return logID(t.Identity.Scope, t.Identity.Key) }

// nameStreams gives each stream a name that no other of the key has, and returns them by those names.
func (w *Writer) nameStreams() map[string]*stream {
	shown := make(map[string]*stream, len(w.streams))
	var unnamed []string
	for name, s := range w.streams {
		if s.shownAs == "" {
			unnamed = append(unnamed, name)
		} else {
			shown[s.shownAs] = s
		}
	}
	slices.Sort(unnamed)
	for _, name := range unnamed {
		free := name
		for n := 2; w.stored.others[free] || shown[free] != nil; n++ {
			free = fmt.Sprintf("%s#%d", name, n)
		}
		w.streams[name].shownAs, shown[free] = free, w.streams[name]
	}
	return shown
}

func (l *storedLog) apply(f *flush) {
	for _, row := range f.rows {
		l.own.Apply(row)
	}
	l.last, l.next, l.inDoubt = f.last, f.last+1, false
}
