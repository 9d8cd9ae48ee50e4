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

func TestCommandsTakeDaysAndPastedKeys(t *testing.T) {
	o := newOpShell(t)
	pasted := o.Park("permanent").Key + " "
	o.says(o.semel(0, "list", "--since", "7d", "--key", pasted), "order-permanent")
	o.says(o.semel(0, "inspect", pasted), "account is closed")
	o.says(o.semel(0, "redrive", "--key", pasted, "--spread", "1d", "--dry-run"), "would apply to 1 task")
	o.says(o.semel(0, "cancel", pasted, "--yes"), "delivered")
}

func TestCancelShowsTheCallsThatWouldStand(t *testing.T) {
	o := newOpShell(t)
	c := o.Park("effect_unknown")
	const stands = "has no Undo. It may have happened"
	o.says(o.confirmAfter(func() { o.Exec(`UPDATE semel.journal_effects SET undoable = false`) }, exitUsage, "cancel", c.Key), "was not cancelled", stands)
	o.says(o.confirmAfter(func() {}, 0, "cancel", c.Key), stands, "delivered")
}
