package main

import (
	"math/rand/v2"
	"strconv"
	"time"
)

const (
	// lease is how soon a dead worker's tasks and messages are taken over.
	lease       = 2 * time.Second
	callTimeout = time.Second
	settle      = time.Second

	// EVENTS has the usual duplicate window. That of BRIEF is over before any
	// takeover, so only the relay's own search keeps a second copy out of it.
	tasksStream, eventsStream, briefStream = "TASKS", "EVENTS", "BRIEF"

	notifySubject = "tasks.trips.notify"
)

// mode is the kind of handler that takes a task.
type mode string

const (
	each  mode = "tasks.orders.each"
	group mode = "tasks.orders.group"
	batch mode = "tasks.orders.batch"
	long  mode = "tasks.trips.book"
)

// Each fault brings a share of the tasks. The slow modes get a fixed number of
// them, so that every fault meets all modes and a large run stays short.
const (
	longPerShare = 5
	eachPerShare = 10
	// topUp is the tasks that are added when a fault still waits for its moment.
	topUp = 24
)

// task is a payload. Tasks are numbered from 0.
type task struct {
	N int `json:"n"`
	// Stumbles fails the first attempt and Doomed every one, after the write
	// and the event.
	Stumbles bool `json:"stumbles,omitempty"`
	Doomed   bool `json:"doomed,omitempty"`
	// Silent emits no event.
	Silent bool `json:"silent,omitempty"`
}

func (t task) key() string { return "task-" + strconv.Itoa(t.N) }

// event is what a task emits. Each run of a handler draws its own nonce and
// writes it to its row too, which ties the event to the run that committed.
type event struct {
	N     int   `json:"n"`
	Nonce int64 `json:"nonce"`
}

func eventSubject(n int) string {
	if n%4 == 0 {
		return "brief.done"
	}
	return "events.done"
}

// workload says what each task is, from its number alone.
type workload struct {
	seed           uint64
	planned, share int
}

func (w workload) mode(n int) mode {
	place, share := n%w.share, w.share
	if n >= w.planned {
		place, share = (n-w.planned)%topUp, topUp
	}
	slow := min(longPerShare+eachPerShare, share/2)
	switch {
	case place < min(longPerShare, share/4):
		return long
	case place < slow:
		return each
	case place < slow+(share-slow)/5:
		return group
	}
	return batch
}

// task also says whether the producer sends it twice.
func (w workload) task(n int) (t task, twice bool) {
	dice := rand.NewPCG(w.seed, uint64(n))
	// A failure takes a whole batch with it, and an event costs more than a
	// batched task, so both are rarer in those modes.
	odds, silent := uint64(20*w.share), dice.Uint64()%10 != 0
	if m := w.mode(n); m == each || m == long {
		odds, silent = 40, false
	}
	roll := dice.Uint64() % odds
	return task{N: n, Doomed: roll == 0, Stumbles: roll == 1 || roll == 2, Silent: silent && roll > 2}, dice.Uint64()%50 == 0
}
