package main

import (
	"testing"
	"time"

	"github.com/semel/semel/admin"
)

func TestScheduleCommands(t *testing.T) {
	o := newOpShell(t)
	o.Exec(`INSERT INTO semel.schedule_clock VALUES ('2026-03-06T15:00:00Z')`)
	o.says(o.semel(0, "schedule", "list"), "No schedule is set.")
	set := []string{"schedule", "set", "digest", "--cron", "0 9 * * MON-FRI", "--zone", "America/New_York", "--subject", "tasks.digest", `{"to":"team"}`, "--actor", "ada"}
	o.says(o.semel(0, set...), "2026-03-09T13:00:00Z", `"digest" is set`)
	o.says(o.semel(0, set...), `"digest" is unchanged`)
	o.semel(0, "schedule", "set", "digest", "--scope", "acme", "--cron", "@every 1s", "--subject", "tasks.digest", "--overlap", "--latest-only")

	o.says(o.semel(exitUsage, "schedule", "set", "x", "--cron", "0 25 * * *", "--subject", "tasks.x"), "0 25 * * *", "above maximum")
	o.says(o.semel(exitUsage, "schedule", "set", "x", "--cron", "@daily", "--zone", "Paris", "--subject", "tasks.x"), `zone "Paris"`)
	o.says(o.semel(exitUsage, "schedule", "set", "x", "--cron", "@daily", "--subject", "tasks.x", "{"), "not JSON")
	o.says(o.semel(exitUsage, "schedule", "set", "x", "--subject", "tasks.x"), "cron")
	o.semel(exitUsage, "schedule", "remove")

	all := opJSON[admin.List[admin.Schedule]](o, 0, "schedule", "list").Items
	if len(all) != 2 || string(all[0].Payload) != `{"to":"team"}` || string(all[1].Payload) != "{}" || !all[1].Overlap || !all[1].LatestOnly ||
		!all[1].Next.Equal(time.Date(2026, time.March, 6, 15, 0, 1, 0, time.UTC)) {
		t.Errorf("%+v", all)
	}
	if got := opJSON[admin.List[admin.Schedule]](o, 0, "schedule", "list", "--scope", "").Items; len(got) != 1 {
		t.Errorf("%+v", got)
	}

	o.says(o.semel(0, "status", "--check"), "Schedules: 2 set, 2 stuck.", "no consumer of this schema")
	o.Exec(`UPDATE semel.schedule_clock SET at = at + interval '1 h'; UPDATE semel.schedules SET look_at = look_at - interval '1 h'`)
	o.says(o.semel(exitAttention, "status", "--check"), `"digest" of scope "acme" is stuck`, "Start a worker")

	o.says(o.semel(1, "schedule", "delete", "digest"), "not confirmed")
	o.says(o.semel(0, "schedule", "delete", "digest", "--yes", "--note", "nobody reads it"), "is deleted")
	o.says(o.semel(exitNoMatch, "schedule", "delete", "digest", "--yes"), "there is no schedule")
	o.says(o.semel(0, "schedule", "list"), "digest in acme")
	o.says(o.semel(0, "list", "audit"), "ada", "schedule-set", "schedule-delete", "nobody reads it")
}
