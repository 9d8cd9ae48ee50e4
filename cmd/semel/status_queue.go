package main

import (
	"fmt"
	"strconv"
	"time"

	"github.com/semel/semel/admin"
	"github.com/semel/semel/internal/kit/text"
)

// addQueue shows a queue's backlog by scope and by priority, and its blocked keys.
func (s *sheet) addQueue(q admin.Queue, now time.Time) {
	s.section(fmt.Sprintf("Queue of %s: %s in %s, %d of them not yet placed and %d behind %s.", q.Consumer,
		text.Count(q.Queued.Count, "task"), text.Count(q.ScopeCount, "scope"), q.Unplaced, q.Behind, text.Count(q.BlockedCount, "blocked key")))
	if len(q.Scopes) > 0 {
		s.section("SCOPE", "QUEUED", "OLDEST")
	}
	for _, scope := range q.Scopes {
		s.row(scope.Scope, strconv.FormatInt(scope.Count, 10), shownAge(now, scope.Oldest))
	}
	if len(q.Priorities) > 0 {
		s.section("PRIORITY", "QUEUED", "OLDEST")
	}
	for _, p := range q.Priorities {
		s.row(strconv.Itoa(p.Priority), strconv.FormatInt(p.Count, 10), shownAge(now, p.Oldest))
	}
	if len(q.Blocked) > 0 {
		s.section("ORDERING KEY", "SCOPE", "FIRST TASK", "STATE", "REASON", "FOR", "BEHIND IT")
	}
	for _, b := range q.Blocked {
		if b.WaitsFor != "" {
			b.Reason = "in a cycle, for a child behind " + b.WaitsFor
		}
		s.row(b.OrderingKey, b.Scope, b.Key, b.State, b.Reason, shownAge(now, b.Since), strconv.FormatInt(b.Behind, 10))
	}
}
