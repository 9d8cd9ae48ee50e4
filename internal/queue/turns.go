package queue

import (
	"cmp"
	"slices"
	"time"
)

// lowerShare is the n for which every nth task is of less than the highest priority that is due.
const lowerShare = 10

// turn is the tasks of one scope with one handler and one priority, which start oldest first.
// The tasks that are not Filed, by a copy that takes no turns, all share the zero turn.
type turn struct {
	Filed        bool
	Scope, Route string
	Priority     int32
}

// dueTurn is a turn with tasks that are due, of which none has been since before Since.
// A search from there passes over the rows that are gone, which an old transaction keeps in the index.
type dueTurn struct {
	turn
	Since time.Time
}

// share is how many of a turn's tasks to take.
type share struct {
	dueTurn
	Tasks int
	// Cap is the most tasks of its scope and route that may then be leased, or -1.
	Cap int

	// Taken and Next are the answer. Next is when the first task that is left fell due, or zero.
	Taken int
	Next  time.Time
}

// turns is a copy's list of the turns that have tasks due. It is only a guide to where
// to look: a turn that is missing is soon found again, and one too many yields nothing.
type turns struct {
	since map[turn]time.Time
	// levels has the turns that are not resting, by falling priority.
	levels []*level
	// resting is the turns whose tasks are due but were not to be had.
	resting []turn
	// taken counts tasks, for the share of the lower priorities. lower is the one of those that was served last.
	taken int
	lower int32
}

// level is the turns of one priority, in the order in which they will be served.
type level struct {
	priority int32
	rotation []turn
}

func (t *turns) any() bool { return len(t.levels) > 0 }

func (t *turns) add(found ...dueTurn) {
	if t.since == nil {
		t.since = map[turn]time.Time{}
	}
	for _, f := range found {
		since, known := t.since[f.turn]
		if !known {
			t.enter(f.turn)
		}
		if !known || f.Since.Before(since) {
			t.since[f.turn] = f.Since
		}
	}
}

func (t *turns) find(priority int32) (i int, found bool) {
	return slices.BinarySearchFunc(t.levels, priority, func(l *level, priority int32) int { return cmp.Compare(priority, l.priority) })
}

func (t *turns) enter(u turn) {
	i, found := t.find(u.Priority)
	if !found {
		t.levels = slices.Insert(t.levels, i, &level{priority: u.Priority})
	}
	t.levels[i].rotation = append(t.levels[i].rotation, u)
}

// endRest gives the resting turns another try.
func (t *turns) endRest() {
	for _, u := range t.resting {
		t.enter(u)
	}
	t.resting = nil
}

// oldest is a time before which no known task fell due. It is zero if there is none.
func (t *turns) oldest() (oldest time.Time) {
	for _, since := range t.since {
		if oldest.IsZero() || since.Before(oldest) {
			oldest = since
		}
	}
	return oldest
}

// deal shares out room for some tasks. settle must follow.
func (t *turns) deal(room int, caps scopeCaps) (shares []*share) {
	if !t.any() {
		return nil
	}
	byTurn := map[turn]*share{}
	for n := range room {
		l := t.nextLevel(t.taken + n + 1)
		u := l.rotation[0]
		l.rotation = append(l.rotation[1:], u)
		if byTurn[u] == nil {
			byTurn[u] = &share{dueTurn: dueTurn{u, t.since[u]}, Cap: -1}
			shares = append(shares, byTurn[u])
		}
		byTurn[u].Tasks++
	}
	// The priorities of a scope share its cap, and one statement does not see its own leases.
	dealt := map[turn]int{}
	for _, s := range shares {
		if most := caps[s.Route]; most > 0 {
			anyPriority := turn{Scope: s.Scope, Route: s.Route}
			s.Cap = max(most-dealt[anyPriority], 0)
			dealt[anyPriority] += s.Tasks
		}
	}
	return shares
}

// nextLevel is the level of the nth task. The lower ones have their share in rotation.
func (t *turns) nextLevel(n int) *level {
	if n%lowerShare != 0 || len(t.levels) == 1 {
		return t.levels[0]
	}
	i, found := t.find(t.lower)
	if found {
		i++
	}
	if i == 0 || i == len(t.levels) {
		i = 1
	}
	t.lower = t.levels[i].priority
	return t.levels[i]
}

// settle takes the answers. It forgets the turns that have no more, and rests those that gave too few.
func (t *turns) settle(shares []*share) {
	leaving := map[turn]bool{}
	for _, s := range shares {
		t.taken += s.Taken
		t.since[s.turn] = s.Next
		switch {
		case s.Next.IsZero():
			delete(t.since, s.turn)
			leaving[s.turn] = true
		case s.Taken < s.Tasks:
			t.resting = append(t.resting, s.turn)
			leaving[s.turn] = true
		}
	}
	if len(leaving) == 0 {
		return
	}
	t.levels = slices.DeleteFunc(t.levels, func(l *level) bool {
		l.rotation = slices.DeleteFunc(l.rotation, func(u turn) bool { return leaving[u] })
		return len(l.rotation) == 0
	})
}
