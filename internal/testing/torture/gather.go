package main

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/nats-io/nats.go/jetstream"
	"golang.org/x/sync/errgroup"

	"github.com/semel/semel"
)

// message is a task, an event or a handoff in a stream.
type message struct {
	event
	subject, key string
	stored       time.Time
	// fenced is set if it was published in an atomic batch.
	fenced bool
}

// tally is what a task left in the business tables and the streams of events. There
// are millions, so it is small and has no pointers.
type tally struct {
	rowNonce, eventNonce  int64
	rows, events, attempt int32
	// fenced and early are about its first event.
	fenced, early bool
}

// arrival is when a stream stored a task's event.
type arrival struct {
	n      int
	stored time.Time
}

// booking is a row of trips or of notices. The column that its table lacks is 0.
type booking struct {
	N                   int
	Charge, Cents, Mail int64
}

// evidence is all that the checker knows of the numbered tasks. None of it comes from Semel's tables.
type evidence struct {
	tallies []tally
	// strays are the numbers of rows and events whose task was never sent.
	strays         []int
	trips, notices map[int][]booking
	agents         map[int]*agentTrace
	handoffs       map[int][]message
	// arrivals has the events of each subject, in the order of their stream.
	arrivals map[string][]arrival
	order    sequences
	log      providerLog
	// holdUps is the times that a publish may bear if a fault held it up.
	holdUps []span
	// losses is when the broker stored what it then lost, and was sent again.
	losses     []span
	lateCopies int
}

func (e *evidence) tallyOf(n int) *tally {
	if n < 0 || n >= len(e.tallies) {
		e.strays = append(e.strays, n)
		return &tally{}
	}
	return &e.tallies[n]
}

func (e *evidence) addRow(n int, nonce int64, attempt int32) {
	t := e.tallyOf(n)
	t.rows, t.rowNonce, t.attempt = t.rows+1, nonce, attempt
}

func (e *evidence) addEvent(m message) {
	t := e.tallyOf(m.N)
	switch {
	case t.events == 0:
		t.events, t.eventNonce, t.fenced, t.early = 1, m.Nonce, m.fenced, m.stored.Before(m.Due)
	case e.isLateCopy(t, m):
		e.lateCopies++
	default:
		t.events++
	}
	e.arrivals[m.subject] = append(e.arrivals[m.subject], arrival{m.N, m.stored})
}

// isLateCopy reports whether m is a true copy that was held up for longer than its stream's
// duplicate window, which is where G3 ends for a stream with no fence.
func (e *evidence) isLateCopy(first *tally, m message) bool {
	heldUp := slices.ContainsFunc(e.holdUps, func(s span) bool { return s.has(m.stored) })
	return m.Nonce == first.eventNonce && m.subject == briefSubject && heldUp
}

func (r *rig) gather(ctx context.Context, log providerLog) (*evidence, error) {
	_, extra := r.feed.progress()
	seen := &evidence{
		tallies: make([]tally, r.feed.work.planned+extra), handoffs: map[int][]message{}, arrivals: map[string][]arrival{},
		log: log, holdUps: r.holdUps, losses: r.losses,
	}
	reading, ctx := errgroup.WithContext(ctx)
	reading.Go(func() error { return r.gatherTallies(ctx, seen) })
	reading.Go(func() error {
		return r.read(ctx, tasksStream, notifySubject, func(m message) { seen.handoffs[m.N] = append(seen.handoffs[m.N], m) })
	})
	reading.Go(func() error { return r.gatherOrder(ctx, &seen.order) })
	reading.Go(func() (err error) {
		seen.agents, err = r.gatherAgents(ctx, log)
		return err
	})
	reading.Go(func() (err error) {
		seen.trips, err = rowsByNumber(ctx, r, `SELECT n, charge, cents, 0::bigint FROM trips`, booking.number)
		if err == nil {
			seen.notices, err = rowsByNumber(ctx, r, `SELECT n, charge, 0::bigint, mail FROM notices`, booking.number)
		}
		return err
	})
	return seen, reading.Wait()
}

func (b booking) number() int { return b.N }

func (r *rig) gatherTallies(ctx context.Context, seen *evidence) error {
	var n int
	var nonce int64
	var attempt int32
	rows, _ := r.pool.Query(ctx, `SELECT n, nonce, attempt FROM orders
		UNION ALL SELECT n, nonce, attempt FROM postings UNION ALL SELECT n, nonce, attempt FROM trips
		UNION ALL SELECT n, nonce, attempt FROM agents`)
	_, err := pgx.ForEachRow(rows, []any{&n, &nonce, &attempt}, func() error {
		seen.addRow(n, nonce, attempt)
		return nil
	})
	for _, from := range [][2]string{{eventsStream, usualSubject}, {eventsStream, postedSubject}, {briefStream, briefSubject}, {fencedStream, fencedSubject}} {
		if err == nil {
			err = r.read(ctx, from[0], from[1], seen.addEvent)
		}
	}
	return err
}

// rowsByNumber reads a query's rows, whose columns are the fields of Row.
func rowsByNumber[Row any](ctx context.Context, r *rig, query string, number func(Row) int) (map[int][]Row, error) {
	rows, _ := r.pool.Query(ctx, query)
	all, err := pgx.CollectRows(rows, pgx.RowToStructByPos[Row])
	byNumber := map[int][]Row{}
	for _, row := range all {
		byNumber[number(row)] = append(byNumber[number(row)], row)
	}
	return byNumber, err
}

// read visits a subject's messages, as many as the stream's leader counts.
func (r *rig) read(ctx context.Context, name, subject string, visit func(message)) (err error) {
	defer func() {
		if err != nil {
			err = fmt.Errorf("read %s from stream %s: %w", subject, name, err)
		}
	}()
	stream, err := r.js.Stream(ctx, name)
	if err != nil {
		return err
	}
	info, err := stream.Info(ctx, jetstream.WithSubjectFilter(subject))
	if err != nil {
		return err
	}
	reader, err := stream.OrderedConsumer(ctx, jetstream.OrderedConsumerConfig{FilterSubjects: []string{subject}})
	if err != nil {
		return err
	}
	// The first pull is lost if it comes before the new consumer is ready, and only a missed heartbeat shows that.
	iterator, err := reader.Messages(jetstream.PullMaxMessages(5000), jetstream.PullExpiry(2*time.Second), jetstream.PullHeartbeat(time.Second))
	if err != nil {
		return err
	}
	defer iterator.Stop()
	var count uint64
	for _, n := range info.State.Subjects {
		count += n
	}
	for range count {
		raw, err := iterator.Next(jetstream.NextMaxWait(patience))
		if err != nil {
			return err
		}
		meta, err := raw.Metadata()
		if err != nil {
			return err
		}
		header := raw.Headers()
		m := message{subject: subject, key: header.Get(semel.HeaderKey), stored: meta.Timestamp, fenced: header.Get("Nats-Batch-Id") != ""}
		if err := json.Unmarshal(raw.Data(), &m.event); err != nil {
			return err
		}
		visit(m)
	}
	return nil
}
