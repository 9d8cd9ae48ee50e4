package main

import (
	"testing"

	"github.com/semel/semel/admin"
)

func TestRecoverCommandEndsTheAlarm(t *testing.T) {
	o := newOpShell(t)
	o.Park("snoozed")
	o.says(o.semel(0, "recover"), "no commits")
	o.Exec(`UPDATE semel.recovery_beats SET beat = 0, acked_through = 0`) // As an older copy would have it.

	o.says(o.semel(exitAttention, "doctor"), "lost commits", "semel recover")
	o.says(o.semel(exitAttention, "status", "--check"), "lost commits", "semel recover")
	o.says(o.semel(0, "recover", "--dry-run"), "from sequence 1", "Nothing has been changed")
	o.says(o.semel(1, "recover"), "not confirmed")
	if n := o.Count(`SELECT count(*) FROM semel.recovery_losses`); n != 0 {
		t.Fatalf("a preview recorded %d losses", n)
	}
	recovered := opJSON[[]admin.Recovery](o, 0, "recover", "--yes", "--actor", "ada", "--note", "restored")
	if len(recovered) != 1 || recovered[0].From != 1 {
		t.Errorf("recovered %+v", recovered)
	}
	o.semel(0, "status", "--check")
	if o.Count(`SELECT count(*) FROM semel.admin_audit WHERE actor = 'ada' AND action = 'recover' AND detail LIKE '%restored'`) != 1 {
		t.Error("the recovery is not in the audit")
	}
}

func TestRecoverLeavesALossThatItsPreviewDidNotShow(t *testing.T) {
	o := newOpShell(t)
	o.Park("snoozed")
	o.Park("permanent")
	const lose = `UPDATE semel.recovery_beats SET beat = 0, acked_through = 0 WHERE consumer = $1`
	o.Exec(lose, "snoozed")
	o.confirmAfter(func() { o.Exec(lose, "permanent") }, 0, "recover")
	if left := opJSON[[]admin.Recovery](o, 0, "recover", "--dry-run"); len(left) != 1 || left[0].Consumer != "permanent" {
		t.Errorf("the losses that are left: %+v", left)
	}
}
