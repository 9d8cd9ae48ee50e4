package main

import (
	"testing"
	"time"

	"github.com/semel/semel/admin"
	"github.com/semel/semel/internal/testing/testenv"
)

func TestPauseAsksIsShownAndIsAudited(t *testing.T) {
	o := newOpShell(t)
	o.Park("snoozed")
	o.says(o.semel(1, "pause", "--consumer", "snoozed"), "would pause the consumer snoozed", "1 task in Postgres", "not confirmed")
	o.says(o.semel(exitUsage, "pause", "--consumer", "snozed", "--yes"), "those known are: snoozed")
	o.says(o.semel(exitUsage, "pause", "--consumer", "snoozed", "--scope", "", "--yes"), "--scope is empty")
	o.WantRows(`SELECT kind FROM semel.task_pauses`)

	o.typed("y\n", 0, "pause", "--consumer", "snoozed", "--actor", "ada", "--note", "an incident")
	o.semel(0, "pause", "--consumer", "snoozed", "--scope", "acme", "--yes", "--actor", "bob")
	o.says(o.semel(0, "pause", "--consumer", "snoozed", "--yes"), "already paused")
	o.says(o.semel(0, "status"), "Paused: the consumer snoozed, by ada", "an incident", "Paused: the scope acme of snoozed, by bob")
	if paused := opJSON[admin.Status](o, 0, "status").Paused; len(paused) != 2 || paused[1].Scope != "acme" {
		t.Errorf("the status has the pauses %+v", paused)
	}
	o.says(o.semel(0, "state", "order-snoozed"), "Paused")

	o.says(o.semel(0, "resume", "--consumer", "snoozed", "--scope", "acme", "--yes", "--actor", "bob"), "Resumed", "Still paused: the consumer snoozed")
	o.semel(0, "resume", "--consumer", "snoozed", "--yes", "--actor", "ada")
	o.says(o.semel(0, "resume", "--consumer", "snoozed", "--yes"), "Nothing changed")
	o.WantRows(`SELECT concat_ws(' ', actor, action, detail) FROM semel.admin_audit ORDER BY seq`,
		"ada pause the consumer snoozed: an incident", "bob pause the scope acme of snoozed",
		"bob resume the scope acme of snoozed", "ada resume the consumer snoozed")
}

func TestStatusSaysThatADurableIsPausedInNATS(t *testing.T) {
	o := newOpShell(t)
	o.Park("snoozed")
	_, err := o.JS.PauseConsumer(t.Context(), "TASKS", "snoozed", time.Now().Add(time.Hour))
	testenv.Must(t, err)
	o.says(o.semel(0, "status"), "The durable of snoozed is paused in NATS", "`semel pause --consumer snoozed`")
}
