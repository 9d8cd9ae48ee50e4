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

	// These share a consumer with ordering keys.
	orderedEach  mode = "tasks.accounts.each"
	orderedGroup mode = "tasks.accounts.group"
	orderedLong  mode = "tasks.accounts.long"
)

// topUp is the tasks that are added when a fault still waits for its moment.
const topUp = 24

// task is a payload. Tasks are numbered from 0.
type task struct {
	N int `json:"n"`
	// Stumbles fails the first attempt and Doomed every one, after the write
	// and the event.
	Stumbles bool `json:"stumbles,omitempty"`
	Doomed   bool `json:"doomed,omitempty"`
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

// Each fault brings a share of the tasks, and every share has all modes. The
// slower a mode is, the fewer it gets.
func (w workload) mode(n int) mode {
	place, share := n%w.share, w.share
	if n >= w.planned {
		place, share = (n-w.planned)%topUp, topUp
	}
	switch {
	case place < max(share/40, min(share/4, 5)):
		return long
	case place < max(share/8, min(share/2, 15)):
		return []mode{each, each, each, each, orderedEach, each, orderedLong}[n%7]
	case n%5 == 0:
		return orderedGroup
	case place < share*5/8:
		return group
	}
	return batch
}

// task also says whether the producer sends it twice.
func (w workload) task(n int) (t task, twice bool) {
	dice := rand.NewPCG(w.seed, uint64(n))
	// A failure takes a whole group or batch with it, so it is rarer there.
	odds := uint64(4 * w.share)
	if m := w.mode(n); m == each || m == long {
		odds = 40
	}
	roll := dice.Uint64() % odds
	return task{N: n, Doomed: roll == 0, Stumbles: roll == 1 || roll == 2}, dice.Uint64()%50 == 0
}
