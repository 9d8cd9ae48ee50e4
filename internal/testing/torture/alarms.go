package main

import (
	"context"
	"fmt"
	"strconv"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
	"github.com/semel/semel/admin"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/kit/pace"
)

// An alarm is a schedule of one second, which is set, changed and deleted while it runs. Every
// second one falls behind, since its tasks end late, and every third may overlap.
var alarms = &scenario{
	name: "alarms", perShare: 0.5,
	tables:    `CREATE TABLE alarms (n integer NOT NULL, tick timestamptz NOT NULL)`,
	newPlayer: func(r *rig) player { return &alarmOwner{rig: r} },
}

const (
	alarmSubject = "tasks.desk.alarm"
	alarmLength  = 3 * time.Second
	alarmLag     = 2500 * time.Millisecond
)

func ringAlarm(ctx context.Context, tx pgx.Tx, t *consumer.Task[task]) (struct{}, error) {
	if early := alarmLag - time.Since(t.Tick()); t.Data.N%2 == 0 && early > 0 {
		return struct{}{}, semel.Snooze(early)
	}
	_, err := tx.Exec(ctx, `INSERT INTO alarms VALUES ($1, $2)`, t.Data.N, t.Tick())
	return struct{}{}, err
}

type alarmOwner struct {
	*rig
	notebook[alarmTrace]
}

type alarmTrace struct {
	// The schedule did not exist outside lifetime, and did throughout surely.
	lifetime, surely span
	ticks            []time.Time
}

func (o *alarmOwner) play(ctx context.Context, n int) error {
	s := admin.Schedule{
		Name: "alarm-" + strconv.Itoa(n), Cron: "@every 1s", Subject: alarmSubject, Payload: fmt.Appendf(nil, `{"n":%d}`, n), Overlap: n%3 == 2,
	}
	set := func(ctx context.Context, a *admin.Admin) error {
		_, err := a.SetSchedule(ctx, s, "torture", "")
		return err
	}
	var told alarmTrace
	told.lifetime.from = time.Now()
	if err := o.operate(ctx, set); err != nil {
		return err
	}
	told.surely.from = time.Now()
	told.surely.to = told.surely.from.Add(alarmLength)
	pace.Sleep(ctx, alarmLength/2)
	s.Cron = "* * * * * *" // The same ticks by another timing, so that one lost in the change shows.
	if err := o.operate(ctx, set); err != nil {
		return err
	}
	err := o.operate(ctx, func(ctx context.Context, a *admin.Admin) error {
		stands, err := a.Schedule(ctx, "", s.Name)
		if err == nil && (stands == nil || !stands.Next.After(told.surely.to)) {
			err = fmt.Errorf("its ticks until %s have not been sent: %+v", told.surely.to, stands)
		}
		return err
	})
	if err != nil {
		return err
	}
	err = o.operate(ctx, func(ctx context.Context, a *admin.Admin) error {
		_, err := a.DeleteSchedule(ctx, "", s.Name, "torture", "")
		return err
	})
	told.lifetime.to = time.Now()
	o.write(n, told)
	return err
}

type alarmRow struct {
	N    int
	Tick time.Time
}

func (o *alarmOwner) judge(ctx context.Context, plays int, _ providerLog, v *verdict) error {
	rows, err := rowsByNumber(ctx, o.rig, `SELECT n, tick FROM alarms`, func(r alarmRow) int { return r.N })
	if err != nil {
		return err
	}
	ticks := 0
	for n := range plays {
		trace := o.pages[n]
		for _, row := range rows[n] {
			trace.ticks = append(trace.ticks, row.Tick)
		}
		v.judgeAlarm(n, trace)
		ticks += len(trace.ticks)
	}
	v.saw("Ticks of schedules", ticks)
	return nil
}

// judgeAlarm requires one row for each second in which the schedule surely existed, and for
// each between those and another row.
func (v *verdict) judgeAlarm(n int, got alarmTrace) {
	rows := map[int64]int{}
	first, last := got.surely.from.Unix()+1, got.surely.to.Unix()
	for _, tick := range got.ticks {
		if !got.lifetime.has(tick) {
			v.violated(g11, "alarm", n, "it ticked at %s, when it was not set", tick)
			return
		}
		rows[tick.Unix()]++
		first, last = min(first, tick.Unix()), max(last, tick.Unix())
	}
	for second := first; second <= last; second++ {
		if rows[second] != 1 {
			v.violated(g11, "alarm", n, "its tick of %s has %d rows", time.Unix(second, 0).UTC(), rows[second])
		}
	}
}
