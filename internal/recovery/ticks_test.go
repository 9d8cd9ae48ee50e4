package recovery_test

import (
	"testing"
	"time"

	"github.com/semel/semel/tasks"
)

func TestTicksThatARestoreSendsAgainRepeatNoCharge(t *testing.T) {
	r := newRig(t)
	client, err := tasks.New(tasks.Config{Pool: r.Pool})
	check(t, err)
	start := time.Now().Add(-4 * time.Hour)
	setClock := func(hours time.Duration) {
		r.Exec(`UPDATE semel.schedule_clock SET at = $1`, start.Add(hours*time.Hour))
		r.Exec(`UPDATE semel.schedules SET look_at = now()`)
	}
	r.Exec(`INSERT INTO semel.schedule_clock VALUES ($1)`, start)
	_, err = client.SetSchedule(t.Context(), nil, tasks.Schedule{Name: "rent", Cron: "@hourly", Subject: "tasks.long", Payload: 100})
	check(t, err)
	work := calling(r.bank.withLookup())

	setClock(1)
	stop := r.start(work)
	r.awaitOrders(1)
	stop()
	restore := r.backUp()
	setClock(3)
	stop = r.start(work)
	r.awaitOrders(3)
	stop()
	restore()

	// With no rewind, the lost ticks come only as new messages, stored after the alarm.
	r.start(work)
	r.await(1, `SELECT count(*) FROM semel.recovery_losses`)
	setClock(3)
	r.awaitOrders(3)
	r.recover()
	r.awaitOrders(3)
	r.wantCharges(3)
}
