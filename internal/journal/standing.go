package journal

import (
	"slices"
	"time"

	"github.com/semel/semel/internal/message/subject"
)

// Standing is how a key stands, over all its hops and the consumers with workers.
type Standing struct {
	// Arrived is set if a task has come, and Cancelled if a cancel has.
	Arrived, Cancelled bool
	// Unfinished is set if a task has neither ended nor been cancelled, and GoingOn
	// if that task is not being abandoned or discarded either.
	Unfinished, GoingOn bool
	// Committed is set if a task is done, and has not handed the key on.
	Committed bool
	// HandedOn is set if a hop has passed the key to another that has not arrived.
	HandedOn bool
	// Behind is set if a consumer has yet to get a message that another has had.
	Behind bool
	// Expected lists the tasks that may yet come, of the messages that are known.
	Expected []Hop
}

// Hop is one of the tasks that a key can have.
type Hop struct{ Consumer, Hop string }

// Over reports whether no wait of the key is open or yet to come.
func (s Standing) Over() bool { return !s.GoingOn && (s.Cancelled || s.allArrived()) }

func (s Standing) allArrived() bool { return s.Arrived && !s.HandedOn && !s.Behind }

// CancelReceipt is the receipt of a cancel that finds the key standing so.
func (s Standing) CancelReceipt() Receipt {
	switch {
	case s.Unfinished:
		return ReceiptDelivered
	case s.Cancelled:
		return ReceiptDuplicate
	case s.allArrived():
		return ReceiptLate
	}
	return ReceiptStored
}

// KeyRows is what Postgres has of a key.
type KeyRows struct {
	hops         []hopRow
	storedCancel bool
}

// hopRow is a row of task_keys.
type hopRow struct {
	Hop
	subject                                  string
	lastSeen                                 time.Time
	arrived, unfinished, done, cancelled, up bool // up: it is being given up
	handedTo, handedSubjects                 []string
}

// Standing judges the rows. Without a roster it knows of no consumer that is behind.
func (k *KeyRows) Standing(roster *Roster) Standing {
	s := Standing{Cancelled: k.storedCancel}
	known, arrived := map[Hop]bool{}, map[string]bool{}
	for _, h := range k.hops {
		known[h.Hop], arrived[h.Hop.Hop] = h.arrived, arrived[h.Hop.Hop] || h.arrived
	}
	expect := func(consumer, hop string) (isMissing bool) {
		at := Hop{consumer, hop}
		hasArrived, listed := known[at]
		if !listed {
			known[at], s.Expected = false, append(s.Expected, at)
		}
		return !hasArrived
	}
	for _, h := range k.hops {
		unfinished := h.unfinished && !h.cancelled
		s.Arrived, s.Cancelled = s.Arrived || h.arrived, s.Cancelled || h.cancelled
		s.Unfinished, s.GoingOn = s.Unfinished || unfinished, s.GoingOn || unfinished && !h.up
		s.Committed = s.Committed || h.done && len(h.handedTo) == 0
		for _, r := range roster.routesOf(h.subject) {
			if expect(r.consumer, h.Hop.Hop) && r.inUse && r.watermark.Before(h.lastSeen) {
				s.Behind = true
			}
		}
		takers := roster.Takers(h.handedSubjects...)
		for _, hop := range h.handedTo {
			s.HandedOn = s.HandedOn || !arrived[hop]
			for _, consumer := range takers {
				expect(consumer, hop)
			}
		}
	}
	return s
}

// Behind lists the consumers whose durables have yet to deliver a message that another consumer has had.
// It also reports whether one of them has had a worker lately.
func (k *KeyRows) Behind(roster *Roster) (consumers []string, active bool) {
	for _, h := range k.hops {
		for _, r := range roster.routesOf(h.subject) {
			hasIt := slices.ContainsFunc(k.hops, func(own hopRow) bool { return own.arrived && own.Hop == Hop{r.consumer, h.Hop.Hop} })
			if !hasIt && r.inUse && r.delivers(h) {
				consumers, active = append(consumers, r.consumer), active || r.active
			}
		}
	}
	slices.Sort(consumers)
	return slices.Compact(consumers), active
}

// Roster is the consumers that have had workers, and what they have handlers for.
type Roster struct {
	consumers []string
	routes    []route
	bySubject map[string][]route
}

type route struct {
	consumer, pattern string
	// inUse is false once no worker has had the handler for the longest retention.
	inUse bool
	// watermark is the consumer's. It has forgotten the keys from before it, and runs none of them.
	watermark time.Time
	// dropped is set once a worker has started without the handler, and active if the consumer has had one within an hour.
	dropped, active bool
	// filter is that of the consumer's durable, if it is known.
	filter []string
	// since is when the consumer first had the handler. Earlier messages may have left their stream by then.
	since time.Time
}

// delivers reports whether the route is bound to get the message of a task.
func (r route) delivers(h hopRow) bool {
	passes := r.filter == nil || slices.ContainsFunc(r.filter, func(filter string) bool { return subject.Covers(filter, h.subject) })
	return passes && !r.dropped && r.watermark.Before(h.lastSeen) && r.since.Before(h.lastSeen)
}

// Takers lists the consumers that can claim a message on one of the subjects. If
// none is known, that is all of them.
func (r *Roster) Takers(subjects ...string) (consumers []string) {
	if len(subjects) == 0 || slices.Contains(subjects, "") {
		return r.consumers
	}
	for _, s := range subjects {
		for _, route := range r.routesOf(s) {
			consumers = append(consumers, route.consumer)
		}
	}
	slices.Sort(consumers)
	return slices.Compact(consumers)
}

func (r *Roster) routesOf(s string) []route {
	routes, cached := r.bySubject[s]
	if cached || s == "" || len(r.routes) == 0 {
		return routes
	}
	routes = slices.DeleteFunc(slices.Clone(r.routes), func(x route) bool { return !subject.Covers(x.pattern, s) })
	r.bySubject[s] = slices.Clone(routes)
	return routes
}
