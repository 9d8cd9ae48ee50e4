package pause

import (
	"context"
	"fmt"
	"sync/atomic"
	"time"

	"golang.org/x/sync/singleflight"

	"github.com/semel/semel/internal/pg"
)

const (
	// HeededWithin is how soon after its commit a pause stops new handlers and calls.
	HeededWithin = 2 * time.Second
	// trustedFor leaves some of that for whatever comes between a look and the call.
	trustedFor = HeededWithin * 3 / 4
	// keptFresh is the age at which a poll reads the list again, so that no task has to.
	keptFresh = 300 * time.Millisecond
	readWait  = 10 * time.Second
)

// View is what a process knows of one consumer's pauses. It is safe for concurrent use.
type View struct {
	db       *pg.DB
	consumer string
	last     atomic.Pointer[List]
	reading  singleflight.Group
}

// NewView does not read anything yet.
func NewView(db *pg.DB, consumer string) *View {
	v := &View{db: db, consumer: consumer}
	v.last.Store(new(List))
	return v
}

// Last returns the list as it was last read, however long ago.
func (v *View) Last() *List { return v.last.Load() }

// Fresh returns the list if that is young enough to act on, and otherwise nil.
func (v *View) Fresh() *List {
	if l := v.Last(); time.Since(l.asked) < trustedFor {
		return l
	}
	return nil
}

// Current is Fresh, and reads the list if it must.
func (v *View) Current(ctx context.Context) (*List, error) {
	if l := v.Fresh(); l != nil {
		return l, nil
	}
	done := v.reading.DoChan("", func() (any, error) {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), readWait)
		defer cancel()
		return nil, v.db.Do(ctx, v.read)
	})
	select {
	case result := <-done:
		if result.Err != nil {
			return nil, fmt.Errorf("read the pauses: %w", result.Err)
		}
		return v.Last(), nil
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
}

// Refresh lets a poll's batch read the list. While anything is paused it always does, so that
// the poll finds no task that the list would still hold back.
func (v *View) Refresh(b *pg.Batch) {
	if l := v.Last(); len(l.All) > 0 || time.Since(l.asked) > keptFresh {
		v.read(b)
	}
}

// SawNone keeps the list fresh between polls. Any was false in a statement that was sent after asked.
func (v *View) SawNone(asked time.Time) {
	_ = v.keep(nil, asked) // Only a pause's pattern can fail.
}

func (v *View) read(b *pg.Batch) {
	asked := time.Now()
	readOfConsumer(b, v.consumer, func(all []Pause) error { return v.keep(all, asked) })
}

// keep stores a list, unless there is a later one.
func (v *View) keep(all []Pause, asked time.Time) error {
	list, err := newList(all, asked)
	for err == nil {
		if last := v.Last(); last.asked.After(asked) || v.last.CompareAndSwap(last, list) {
			break
		}
	}
	return err
}
