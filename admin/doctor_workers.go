package admin

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/semel/semel/internal/kit/text"
	"github.com/semel/semel/internal/upkeep"
)

// shownCopies is the most copies of one version that a finding names.
const shownCopies = 5

// examineCopies lists the running workers and relays, in one finding for each
// consumer and version.
func (d *doctor) examineCopies(ctx context.Context) error {
	copies, err := upkeep.LiveCopies(ctx, d.db)
	if err != nil {
		return err
	}
	d.report("copies", "running copies", fmt.Sprintf("%d recorded", len(copies)))
	type build struct{ about, version string }
	var builds []build
	places := map[build][]string{}
	for _, c := range copies {
		b := build{"workers of " + c.Consumer, fmt.Sprintf("Semel %s for schema version %d", c.Version, c.SchemaVersion)}
		if c.Kind == upkeep.CopyRelay {
			b.about = "relays"
		}
		if places[b] == nil {
			builds = append(builds, b)
		}
		places[b] = append(places[b], fmt.Sprintf("%s (pid %d)", c.Host, c.PID))
	}
	for _, b := range builds {
		count := len(places[b])
		named := strings.Join(places[b][:min(count, shownCopies)], ", ")
		if count > shownCopies {
			named += fmt.Sprintf(" and %d more", count-shownCopies)
		}
		d.report("copy_version", b.about, fmt.Sprintf("%d running %s: %s", count, b.version, named))
	}
	return nil
}

func (d *doctor) examineAttendance(s *Status) {
	for _, c := range s.Consumers {
		if c.Stream == "" {
			continue
		}
		message := "it has a backlog, and no live worker"
		if c.Overdue.Count > 0 {
			message = fmt.Sprintf("it has %s, the oldest due for %s, and no live worker",
				text.Count(c.Overdue.Count, "due task"), s.At.Sub(c.Overdue.Oldest).Round(time.Second))
		}
		d.report("no_worker", "consumer "+c.Name, "no due work lacks a worker", fault{c.Unattended, Warning, "no_worker", message,
			"Start a worker for it. Until then none of its tasks is run, retried or woken."})
	}
}

func (d *doctor) examineQueues(s *Status) {
	for _, q := range s.Queues {
		attended := slices.ContainsFunc(s.Consumers, func(c Consumer) bool { return c.Name == q.Consumer && c.Workers > 0 })
		d.report("queue", "queue of "+q.Consumer, "it has a worker, and nothing in it waits for a person",
			fault{q.stopped > 0, Warning, "queue_blocked", fmt.Sprintf("it has %s behind held or dead ones", text.Count(q.stopped, "task")),
				"`semel status` names the first task of each ordering key. Redrive or discard it."},
			fault{q.cycles.Count > 0, Problem, "queue_cycle", fmt.Sprintf("%s await children that are behind each other", text.Count(q.cycles.Count, "task")),
				"`semel status` names them. Cancel one task of each cycle."},
			fault{q.Queued.Count > 0 && !attended, Warning, "queue_unattended",
				fmt.Sprintf("it has %s, and no live worker", text.Count(q.Queued.Count, "task")),
				"Start a worker for it. Their messages are acked, so the broker's backlog does not show them."})
	}
}
