package main

import (
	"slices"
	"strings"
	"testing"

	"github.com/semel/semel/admin"
	"github.com/semel/semel/internal/testing/parkedcases"
	"github.com/semel/semel/internal/testing/testenv"
)

// wantReceipt runs a command as a script would, and with no broker to reach.
func (o opShell) wantReceipt(want string, args ...string) {
	o.t.Helper()
	got := opJSON[struct{ Receipt string }](o, 0, append(args, "--nats-url", "not a URL")...)
	if got.Receipt != want {
		o.t.Fatalf("semel %q got the receipt %q, want %q", args, got.Receipt, want)
	}
}

func TestSignalPrintsEachReceipt(t *testing.T) {
	o := newOpShell(t)
	a := o.Approvals()
	const yes, no = `{"approved":true}`, `{"approved":false}`

	o.wantReceipt("stored", "signal", "early", "approval", no)
	a.Submit("", "early", parkedcases.Request{})
	a.AwaitEnd("early", "done")

	a.Ask("", "r1", parkedcases.Request{})
	o.says(o.semel(0, "state", "r1"), "waiting", "signal approval until ")
	o.wantReceipt("delivered", "signal", "r1", "approval", yes, "--actor", "ada", "--note", "ticket 12")
	o.wantReceipt("duplicate", "signal", "r1", "approval", ` { "approved": true }`)
	o.wantReceipt("conflict", "signal", "r1", "approval", no)
	a.AwaitEnd("r1", "done")
	o.says(o.semel(0, "signal", "r1", "second-opinion", yes), "late: ", "never sees it")
	if early, r1 := a.Verdicts("early"), a.Verdicts("r1"); early != "false" || r1 != "true" {
		t.Errorf("the verdicts are %q and %q, want false and true", early, r1)
	}

	o.says(o.semel(0, "state", "r1"), "done", "decided")
	o.says(o.semel(0, "state", "r1", "--json"), `"done"`, "decided")
	o.says(o.semel(0, "state", "never-sent"), "unknown")
	o.says(o.semel(0, "inspect", "r1"), "began to wait for the signal approval, until ", "stopped waiting for the signal approval", "sent events.approval_needed",
		"signal approval: delivered", "signal approval: duplicate", "signal approval: conflict", "signal second-opinion: late")
	audit := o.semel(0, "list", "audit", "--key", "r1")
	o.says(audit, "ada", "ticket 12", "receipt delivered", "receipt duplicate", "receipt conflict", "receipt late")
	if strings.Contains(audit, "approved") {
		t.Errorf("the audit, which is never purged, holds a payload:\n%s", audit)
	}
}

func TestABadSignalIsExplainedAndLeavesTheWaitOpen(t *testing.T) {
	o := newOpShell(t)
	a := o.Approvals()
	a.Ask("", "r1", parkedcases.Request{})
	for _, c := range []struct{ key, name, payload, want string }{
		{"r1", "approval", `{approved:true}`, "not JSON"},
		{"r1", "approval", ``, "not JSON"},
		{"r1", "approval", "\"\xff\"", "not JSON"},
		{"r1", "approval", `{"approved":"yes"}`, "approval"},
		{"r1", "approval", `"` + strings.Repeat("x", 1<<20) + `"`, "limit"},
		{"r1", "", `{}`, "name"},
		{"r1", "a\x00b", `{}`, "name"},
		{"r1", strings.Repeat("n", 5000), `{}`, "name"},
		{"", "approval", `{}`, "key"},
	} {
		stdout, stderr := o.typed("", exitUsage, "signal", c.key, c.name, c.payload, "--json")
		o.says(stderr, c.want)
		if stdout != "" {
			t.Errorf("a refused signal printed %s", stdout)
		}
	}
	o.semel(exitUsage, "signal", "r1", "approval")
	if n := o.Count(`SELECT count(*) FROM semel.admin_audit`); n != 0 {
		t.Errorf("refused signals left %d entries in the audit", n)
	}
	o.wantReceipt("delivered", "signal", "r1", "approval", `{"approved":true}`)
	a.AwaitEnd("r1", "done")
}

func TestASignalAndItsAuditEntryCommitTogether(t *testing.T) {
	o := newOpShell(t)
	o.Exec(`ALTER TABLE semel.admin_audit ADD CONSTRAINT closed CHECK (false)`)
	o.semel(1, "signal", "r1", "approval", "1")
	o.semel(1, "cancel", "r1", "--yes")
	o.Exec(`ALTER TABLE semel.admin_audit DROP CONSTRAINT closed`)
	o.wantReceipt("stored", "signal", "r1", "approval", "2")
	o.wantReceipt("stored", "cancel", "r1", "--yes")
}

func TestTheScopeIsNeverGuessed(t *testing.T) {
	o := newOpShell(t)
	a := o.Approvals()
	a.Ask("acme", "r1", parkedcases.Request{})
	for _, command := range []string{`signal r1 approval {"approved":false}`, "send r1 chat 1 --id 1", "cancel r1 --yes", "state r1", "erase --root r1 --yes"} {
		o.says(o.semel(exitNoMatch, strings.Fields(command)...), `known only in ["acme"]`, "--scope")
	}
	o.wantReceipt("stored", "cancel", "r1", "--yes", "--scope", "")
	o.says(o.semel(0, "state", "r1", "--scope", "acme"), "waiting")
	o.wantReceipt("stored", "cancel", "r1", "--yes", "--scope", "other")
	o.wantReceipt("delivered", "signal", "r1", "approval", `{"approved":true}`, "--scope", "acme")
	a.AwaitEnd("r1", "done")
	if got := a.Verdicts("r1"); got != "true" {
		t.Errorf("the verdict is %q", got)
	}
}

func TestCancelPrintsEachReceipt(t *testing.T) {
	o := newOpShell(t)
	a := o.Approvals()
	a.Ask("", "r1", parkedcases.Request{Checks: 1, HoldLast: true})
	_, question := o.typed("n\n", 1, "cancel", "r1")
	o.says(question, "waiting", "Go ahead?", "nothing was changed")
	stdout, _ := o.typed("y\n", 0, "cancel", "r1", "--reason", "the customer withdrew")
	o.says(stdout, "delivered: ")
	a.AwaitEnd("r1", "abandoned")
	o.wantReceipt("duplicate", "cancel", "r1", "--yes")
	o.says(o.semel(0, "inspect", "r1"), "cancel: delivered: the customer withdrew", "abandoned after a cancel: the customer withdrew")
	o.says(o.semel(0, "state", "r1"), "the customer withdrew")

	o.wantReceipt("stored", "cancel", "early", "--yes", "--actor", "ada")
	early := opJSON[admin.Timeline](o, 0, "inspect", "early")
	stored := slices.ContainsFunc(early.Events, func(e admin.Event) bool { return e.Kind == "cancel" && e.State == "stored" })
	if !stored || len(early.Receipts) > 0 {
		t.Errorf("a stored cancel should show as that, and as no task: %+v", early)
	}
	a.Submit("", "early", parkedcases.Request{})
	a.AwaitEnd("early", "abandoned")
	o.says(o.semel(0, "inspect", "early"), "abandoned after a cancel: cancelled by ada")

	o.wantReceipt("stored", "signal", "paid", "approval", `{"approved":true}`)
	a.Submit("", "paid", parkedcases.Request{})
	a.AwaitEnd("paid", "done")
	o.wantReceipt("late", "cancel", "paid", "--yes")
	o.says(o.semel(0, "inspect", "paid"), "cancel: late")
	if n := o.Count(`SELECT count(*) FROM semel.admin_audit WHERE action = 'cancel'`); n != 4 {
		t.Errorf("the audit has %d cancels, want 4", n)
	}
}

func TestTheCommandsShowWaitingAsItsOwnState(t *testing.T) {
	o := newOpShell(t)
	a := o.Approvals()
	a.Ask("", "r1", parkedcases.Request{Checks: 1})
	testenv.Eventually(t, "the worker to be listed", func() bool { return o.Count(`SELECT count(*) FROM semel.upkeep_copies`) == 1 })
	o.says(o.semel(0, "status", "--check"), "WAITING", "Nothing needs attention.")
	o.says(o.semel(0, "list", "--state", "waiting"), "r1", "waits for signal approval until ")
	o.says(o.semel(exitAttention, "redrive", "--key", "r1", "--yes"), "signal or cancel it")

	a.Ask("", "r2", parkedcases.Request{Checks: 2, HoldLast: true})
	child := testenv.Value[string](o.Env, `SELECT key FROM semel.task_pending WHERE state = 'held'`)
	o.says(o.semel(0, "inspect", "r2"), "Waits for", "check-1: "+child+" is held (unclassified)")
	if under := opJSON[admin.List[admin.Task]](o, 0, "list", "--root", "r2"); len(under.Items) != 2 {
		t.Errorf("under r2 are %+v, want it and its held check", under.Items)
	}

	o.semel(0, "abandon", "--root", "r2", "--yes")
	a.AwaitEnd("r2", "abandoned")
	a.AwaitEnd(child, "abandoned")
	a.Stop()
	o.wantReceipt("delivered", "signal", "r1", "approval", `{"approved":true}`)
	o.Exec(`UPDATE semel.journal_wakeups SET due_at = due_at - interval '5 min'`)
	o.says(o.semel(exitAttention, "status", "--check"), "approvals has due work and no live worker: 1 task")
	o.says(o.semel(exitAttention, "doctor", "--strict"), "no live worker")
}

func TestSendFillsAMailbox(t *testing.T) {
	o := newOpShell(t)
	o.says(o.semel(0, "send", "k", "chat", `"hello"`, "--id", "m1"), "stored: ", "mailbox")
	o.wantReceipt("duplicate", "send", "k", "chat", `"hello"`, "--id", "m1")
	o.wantReceipt("stored", "send", "k", "chat", `"hello"`, "--id", "m2")
	o.semel(2, "send", "k", "chat", `"no id"`)
	o.says(o.semel(0, "state", "k"), "Unread", `chat m1: "hello"`, `chat m2: "hello"`)
	o.says(o.semel(0, "inspect", "k"), "mailbox chat: stored", "mailbox chat: duplicate")
}
