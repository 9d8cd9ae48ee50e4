package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel/bench/internal/job"
	"github.com/semel/semel/internal/dev/process"
)

const (
	// fewest is the size of the smallest backlog that is sized by rate.
	fewest = 200
	// poll does not limit precision: a run ends at the last event's own timestamp.
	poll = 50 * time.Millisecond
	// patience is how long a worker may make no progress before its run fails.
	patience = time.Minute
)

// A trial is one worker process, with streams of its own and what it was sent.
type trial struct {
	*contender
	js            jetstream.JetStream
	db            *database
	tasks, events jetstream.Stream
	process       *process.Process
	durable       string // the JetStream consumer that the worker made
	sent          load
}

// result is what a trial measured.
type result struct {
	orders  int
	elapsed time.Duration
	wal     int64 // bytes written while the clock ran
	tally
	peakRSS int64 // bytes; zero where the system does not say
	tables  []tableStats
}

func (r result) rate() float64 { return float64(r.orders) / r.elapsed.Seconds() }

// try starts a contender on fresh streams and warms it up, so that start-up and
// migrations count for no one. It then calls measure, stops the worker and
// checks what it wrote.
func (r *rig) try(ctx context.Context, c *contender, db *database, measure func(*trial) (result, error)) (res result, err error) {
	t := &trial{contender: c, js: r.js, db: db}
	if t.tasks, err = r.freshStream(ctx, job.TaskStream, "tasks.>", false); err != nil {
		return res, err
	}
	if t.events, err = r.freshStream(ctx, job.EventStream, "events.>", c.fenced); err != nil {
		return res, err
	}
	if err := db.freshTables(ctx); err != nil {
		return res, err
	}
	workerURL, disconnect, err := r.reach(db.workerURL)
	if err != nil {
		return res, err
	}
	defer disconnect()
	if t.process, err = r.start(ctx, c, workerURL); err != nil {
		return res, err
	}
	defer func() {
		t.process.Kill()
		if err != nil {
			err = fmt.Errorf("%s: %w\n%s", c.name, err, t.process.Tail(20))
		}
	}()
	if err := t.warmUp(ctx); err != nil {
		return res, err
	}
	if res, err = measure(t); err != nil {
		return res, err
	}
	// Not the exit status's figure, which starts from the size of the parent.
	res.peakRSS = procBytes(fmt.Sprintf("/proc/%d/status", t.process.PID()), "VmHWM")
	if err := t.stop(ctx); err != nil {
		return res, err
	}
	// Before the counting, whose scans are not the worker's.
	if res.tables, err = db.tables(ctx); err != nil {
		return res, err
	}
	if res.tally, err = t.count(ctx); err != nil {
		return res, err
	}
	return res, res.check(c, t.sent)
}

// tryFresh is try on a database of its own.
func (r *rig) tryFresh(ctx context.Context, c *contender, measure func(*trial) (result, error)) (result, error) {
	db, err := r.newDatabase(ctx)
	if err != nil {
		return result{}, err
	}
	defer db.drop()
	return r.try(ctx, c, db, measure)
}

// warmUp waits for the worker to serve, then gives it a third of a second of
// full load, in which it opens its connections and prepares its statements.
func (t *trial) warmUp(ctx context.Context) error {
	if err := t.send(ctx, load{orders: 1}); err != nil {
		return err
	}
	if _, err := t.finish(ctx); err != nil {
		return err
	}
	if t.behind > 0 {
		if err := t.blockAccount(ctx); err != nil {
			return err
		}
	}
	_, err := t.drain(ctx, load{orders: max(fewest, int(t.rate/3))})
	return err
}

// drain times the worker over a backlog. The backlog is stored while the
// worker's consumer is paused, and the clock runs from its resumption to the
// storing of the last event.
func (t *trial) drain(ctx context.Context, l load) (result, error) {
	if err := t.preload(ctx, l); err != nil {
		return result{}, err
	}
	return t.release(ctx, l)
}

func (t *trial) preload(ctx context.Context, l load) error {
	if _, err := t.tasks.PauseConsumer(ctx, t.durable, time.Now().Add(24*time.Hour)); err != nil {
		return err
	}
	return t.send(ctx, l)
}

func (t *trial) release(ctx context.Context, l load) (result, error) {
	consumer, err := t.consumer(ctx)
	if err != nil {
		return result{}, err
	}
	if waiting := t.undelivered(consumer); waiting != l.tasks() {
		return result{}, fmt.Errorf("%d of the backlog's %d tasks are waiting at the start", waiting, l.tasks())
	}
	walBefore, err := t.db.wal(ctx)
	if err != nil {
		return result{}, err
	}
	start := time.Now()
	if _, err := t.tasks.ResumeConsumer(ctx, t.durable); err != nil {
		return result{}, err
	}
	end, err := t.finish(ctx)
	if err != nil {
		return result{}, err
	}
	walAfter, err := t.db.wal(ctx)
	return result{orders: l.orders, elapsed: end.Sub(start), wal: walAfter - walBefore}, err
}

// finish waits until every event is stored and every task acked. It returns the
// time of the last event.
func (t *trial) finish(ctx context.Context) (time.Time, error) {
	want := expected(t.contender, t.sent).events
	seen, progressed := 0, time.Now()
	for {
		info, err := t.events.Info(ctx)
		if err != nil {
			return time.Time{}, err
		}
		stored := int(info.State.Msgs)
		if stored >= want {
			consumer, err := t.consumer(ctx)
			if err != nil {
				return time.Time{}, err
			}
			if t.undelivered(consumer) == 0 && consumer.NumAckPending == 0 {
				t.durable = consumer.Name
				return info.State.LastTime, nil
			}
		}
		if stored > seen {
			seen, progressed = stored, time.Now()
		}
		if time.Since(progressed) > patience {
			return time.Time{}, fmt.Errorf("stalled at %d of %d events, or with tasks not acked", stored, want)
		}
		if err := t.sleep(ctx, poll); err != nil {
			return time.Time{}, err
		}
	}
}

// undelivered goes by sequence, since the server's NumPending lags behind the stream.
func (t *trial) undelivered(consumer *jetstream.ConsumerInfo) int {
	return t.sent.tasks() - int(consumer.Delivered.Stream)
}

func (t *trial) consumer(ctx context.Context) (*jetstream.ConsumerInfo, error) {
	var found []*jetstream.ConsumerInfo
	list := t.tasks.ListConsumers(ctx)
	for info := range list.Info() {
		found = append(found, info)
	}
	if len(found) != 1 {
		return nil, errors.Join(fmt.Errorf("the task stream has %d consumers, not one", len(found)), list.Err())
	}
	return found[0], nil
}

// sleep is cut short by the worker's exit.
func (t *trial) sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
		return nil
	case <-t.process.Done():
		return errors.New("the worker exited")
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (t *trial) stop(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	return t.process.Drain(ctx)
}
