package pg

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/semel/semel/internal/kit/pace"
)

const (
	// Looks are quickLook apart after there has been work, and slow down to idleLook.
	quickLook = 10 * time.Millisecond
	idleLook  = 125 * time.Millisecond
	// commitTime is how soon a transaction that has just written is first expected to have committed.
	commitTime = 5 * time.Millisecond
	// thoroughEvery is the least time between two looks that also ask Watch.Anything.
	thoroughEvery = 450 * time.Millisecond
	// restPerWork keeps looks cheap while an old transaction leaves dead rows in the indexes.
	// It counts only the time beyond usualWork.
	restPerWork = 200
	usualWork   = 500 * time.Microsecond
	lookWait    = 5 * time.Second
)

// Watch is what one polling loop asks of the lookout. Its two expressions have Name, if that is set, as $1.
type Watch struct {
	Name string
	// Newest is the due time of the last row that has just fallen due. See [NewestDue].
	Newest string
	// Anything is true if a poll could have something to do. See [AnyDue].
	Anything string
	// Poll is called when Newest changes, and once Every has passed since Anything was last seen to be false.
	Poll  func()
	Every time.Duration
	// Idle, if set, is called when Anything was false. asked is a time before that look.
	Idle func(asked time.Time)
}

// IdleRest is the longest that a loop with a Watch rests. It is for what the Watch does not ask about.
func IdleRest(every, lease time.Duration) time.Duration {
	return max(every, min(lease/6, 5*time.Second))
}

type watcher struct {
	Watch
	ticker *time.Ticker
	newest string
}

// lookout finds the work that other transactions commit, by one small statement for all loops on a DB.
// NOTIFY would be quicker, but it makes the callers' commits wait for each other and fails
// a prepared transaction, and LISTEN hears nothing behind a pooler.
type lookout struct {
	alarm pace.Alarm
	// stirred is when, in Unix nanoseconds, work was last found or expected.
	stirred    atomic.Int64
	thoroughAt time.Time

	watchersMu sync.Mutex
	watchers   []*watcher

	// runMu is held while the goroutine that looks is started or stopped.
	runMu sync.Mutex
	run   *pace.Group
}

// lookouts is those of this process that reach Postgres. No caller can hurry the others.
var lookouts sync.Map // *lookout -> its schema's name

// ExpectWork tells this process's lookouts on the schema that a transaction has written rows
// for them. Only its owner knows when it commits, so they look often, and then ever less so.
func (db *DB) ExpectWork() {
	for running, schema := range lookouts.Range {
		if l := running.(*lookout); schema == db.schema {
			l.stirred.Store(time.Now().UnixNano())
			l.alarm.Ring(commitTime)
		}
	}
}

// Watch calls w.Poll as that describes, until ctx ends. While looks fail or hang, that is at each w.Every.
func (db *DB) Watch(ctx context.Context, w Watch) {
	me := &watcher{Watch: w, ticker: time.NewTicker(w.Every)}
	defer me.ticker.Stop()
	db.changeWatchers(ctx, func(all []*watcher) []*watcher { return append(all, me) })
	defer db.changeWatchers(ctx, func(all []*watcher) []*watcher {
		return slices.DeleteFunc(all, func(other *watcher) bool { return other == me })
	})
	for {
		select {
		case <-me.ticker.C:
			w.Poll()
		case <-ctx.Done():
			return
		}
	}
}

// changeWatchers keeps the lookout running for as long as it has any.
func (db *DB) changeWatchers(ctx context.Context, change func([]*watcher) []*watcher) {
	l := &db.lookout
	l.runMu.Lock()
	defer l.runMu.Unlock()
	before := l.current()
	after := change(slices.Clone(before))
	l.watchersMu.Lock()
	l.watchers = after
	l.watchersMu.Unlock()
	switch {
	case len(before) == 0:
		l.run = pace.NewGroup(context.WithoutCancel(ctx))
		l.run.Go(func(ctx context.Context) {
			l.alarm.Repeat(ctx, quickLook, func() time.Duration { return l.look(ctx, db) })
		})
	case len(after) == 0:
		l.run.Stop()
		lookouts.Delete(l)
	}
}

func (l *lookout) current() []*watcher {
	l.watchersMu.Lock()
	defer l.watchersMu.Unlock()
	return l.watchers
}

// look asks once for all watchers, and returns how long to rest.
func (l *lookout) look(ctx context.Context, db *DB) time.Duration {
	watchers, asked := l.current(), time.Now()
	thorough := asked.After(l.thoroughAt)
	seen, work, err := db.lookFor(ctx, watchers, thorough)
	if err != nil { // The polls go on, and report it.
		lookouts.Delete(l)
		return time.Second
	}
	lookouts.Store(l, db.schema)
	for i, w := range watchers {
		if seen[i].newest != "" && seen[i].newest != w.newest {
			l.stirred.Store(time.Now().UnixNano())
			w.Poll()
		}
		w.newest = seen[i].newest
		if !thorough || seen[i].anything {
			continue
		}
		w.ticker.Reset(w.Every)
		if w.Idle != nil {
			w.Idle(asked)
		}
	}
	rest := min(max(time.Since(time.Unix(0, l.stirred.Load()))/8, quickLook), idleLook)
	owed := restPerWork * (work - usualWork)
	if thorough {
		l.thoroughAt = time.Now().Add(max(thoroughEvery, owed))
		return rest
	}
	return max(rest, min(owed, time.Second))
}
