package main

import "testing"

func TestConfirmedActionTakesOnlyWhatItShowed(t *testing.T) {
	o := newOpShell(t)
	o.Park("permanent")
	o.Park("snoozed")
	output := o.confirmAfter(func() {
		o.Park("failed")
		o.Exec(`UPDATE semel.task_pending SET reason = 'woken' WHERE reason = 'snoozed'`)
	}, exitAttention, "discard", "--all")
	o.says(output, "would apply to 2 tasks", "applied to 1 task", "has changed")
	if left := o.Count(`SELECT count(*) FROM semel.task_pending WHERE consumer IN ('snoozed', 'failed')`); left != 2 {
		t.Errorf("%d of the tasks that came or changed are left, want 2", left)
	}
}
