package semeltest

import (
	"fmt"
	"sync"
	"time"

	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/queue/schedule"
	"github.com/semel/semel/tasks"
)

// scheduleStart is the same for every Env, so that all runs of a drill have the same ticks.
var scheduleStart = sync.OnceValue(time.Now)

// Schedule sets a schedule, as [tasks.Client.SetSchedule] does. The clock of schedules stands
// still in an Env, so it ticks only when [Env.Advance] passes one of its times.
func (e *Env) Schedule(s tasks.Schedule) tasks.Ticks {
	e.t.Helper()
	ctx, cancel := e.bounded()
	defer cancel()
	ticks, err := e.taskClient().SetSchedule(ctx, nil, s)
	e.must("set the schedule "+s.Name, err)
	return ticks
}

func (e *Env) stopScheduleClock() {
	e.t.Helper()
	e.Exec(`INSERT INTO semel.schedule_clock VALUES ($1)`, scheduleStart())
}

func (e *Env) advanceSchedules(d time.Duration) {
	e.t.Helper()
	e.Exec(`UPDATE semel.schedule_clock SET at = at + $1::bigint * interval '1 microsecond'`, d.Microseconds())
	e.Exec(`UPDATE semel.schedules SET look_at = now()`)
}

// dueSchedules describes those that have a tick to send. One that waits for its last tick is
// as busy as that task is. The mark changes with every tick that is sent.
func (e *Env) dueSchedules() (busy []string, mark string) {
	e.t.Helper()
	ctx, cancel := e.bounded()
	defer cancel()
	db, err := pg.New(e.Pool, "")
	e.must("read the schedules", err)
	_, notable, err := schedule.Survey(ctx, db)
	e.must("read the schedules", err)
	for _, s := range notable {
		if s.Due && !s.Waits {
			busy = append(busy, fmt.Sprintf("the schedule %q has yet to send its tick of %s", s.Name, s.Next.UTC().Format(time.RFC3339)))
		}
	}
	return busy, fmt.Sprint(e.Count(`SELECT coalesce(sum(extract(epoch FROM next_tick)), 0)::bigint FROM semel.schedules`), ";")
}
