package main

import (
	"errors"
	"strconv"
	"time"

	"github.com/semel/semel"
)

// mode is the kind of handler that takes a task, and its subject.
type mode string

const (
	each      mode = "tasks.orders.each"
	group     mode = "tasks.orders.group"
	batch     mode = "tasks.orders.batch"
	pipelined mode = "tasks.orders.pipelined"
	viaSQL    mode = "tasks.orders.sql"
	long      mode = "tasks.trips.book"
	agent     mode = "tasks.agents.run"

	notifySubject = "tasks.trips.notify"
)

// twist is what a task does besides succeeding.
type twist string

const (
	// stumbles fails the first attempt and doomed every one, after the write and the event.
	stumbles twist = "stumbles"
	doomed   twist = "doomed"
	// snoozes goes on only after snoozeCount snoozes.
	snoozes twist = "snoozes"
	// delays sends its event with a delay.
	delays twist = "delays"
	// abandons gives up after two charges.
	abandons twist = "abandons"
)

const (
	snoozeCount, snoozeTime = 3, 150 * time.Millisecond
	eventDelay              = 500 * time.Millisecond
)

// task is a payload. Tasks are numbered from 0.
type task struct {
	N     int   `json:"n"`
	Twist twist `json:"twist,omitempty"`
	// Seed is that of a generated agent's program.
	Seed uint32 `json:"seed,omitempty"`
}

func (t task) key() string { return "task-" + strconv.Itoa(t.N) }

func (t task) failure(attempt int) error {
	switch {
	case t.Twist == doomed:
		return semel.Permanent(errors.New("doomed by the plan"))
	case t.Twist == stumbles && attempt == 1:
		return errors.New("stumbled by the plan")
	}
	return nil
}

// event is what a task emits. Each run of a handler draws its own nonce and
// writes it to its row too, which ties the event to the run that committed.
type event struct {
	N     int   `json:"n"`
	Nonce int64 `json:"nonce"`
	// Name is set in an event that an agent sends in mid-task.
	Name string `json:"name,omitempty"`
	// Due is set in a delayed event.
	Due time.Time `json:"due,omitzero"`
}

const usualSubject, briefSubject, fencedSubject = "events.done", "brief.done", "fenced.done"

func eventSubject(n int) string {
	switch {
	case n%4 == 0:
		return briefSubject
	case n%16 == 1:
		return fencedSubject
	}
	return usualSubject
}
