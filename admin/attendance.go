package admin

import (
	"context"
	"fmt"
	"time"

	"github.com/semel/semel/internal/kit/text"
)

// overdueAfter is how long a task is due before a worker is thought missing. It
// lets a restart pass unremarked.
const overdueAfter = 10 * time.Second

// measureAttendance counts each consumer's live workers, and what is overdue for lack of one.
func (a *Admin) measureAttendance(ctx context.Context, s *Status) error {
	rows, err := readAttendance(ctx, a.db, overdueAfter)
	for _, r := range rows {
		c := s.consumer(r.Consumer)
		c.Workers, c.Overdue = r.Workers, Level{r.Overdue, orZero(r.Oldest)}
		c.Unattended = r.Workers == 0 && (r.Overdue > 0 || r.Queued)
	}
	return err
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
