package admin

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/semel/semel/internal/kit/text"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// Severity is how much a finding matters.
type Severity string

// The severities.
const (
	OK      Severity = "ok"
	Warning Severity = "warning" // a guarantee has a limit that you should know of
	Problem Severity = "problem" // tasks can be lost, stranded or run twice
)

// Finding is one thing that [Admin.Doctor] found.
type Finding struct {
	Severity Severity `json:"severity"`
	// Check is a name for scripts, which does not change with the wording.
	Check string `json:"check"`
	// About is what was checked, such as "stream TASKS".
	About   string `json:"about"`
	Message string `json:"message"`
	Fix     string `json:"fix,omitempty"`
}

// idleOutbox is how long a due message waits before a relay is thought missing.
const idleOutbox = time.Minute

// Doctor checks the servers for what would weaken a guarantee, and changes
// nothing. Each thing checked has its faults listed, or one finding that is OK.
// A broker that does not answer is a finding, and not an error.
func (a *Admin) Doctor(ctx context.Context) ([]Finding, error) {
	ctx, cancel := a.bounded(ctx, 1)
	defer cancel()
	d := &doctor{Admin: a}
	if err := d.examine(ctx); err != nil {
		return nil, a.failed(ctx, "doctor", err)
	}
	return d.findings, nil
}

type doctor struct {
	*Admin
	findings []Finding
}

// fault is a finding that holds if found is set.
type fault struct {
	found               bool
	severity            Severity
	check, message, fix string
}

// report records the faults that were found, or else that all is well.
func (d *doctor) report(check, about, well string, faults ...fault) {
	faults = slices.DeleteFunc(faults, func(f fault) bool { return !f.found })
	if len(faults) == 0 {
		faults = []fault{{severity: OK, check: check, message: well}}
	}
	for _, f := range faults {
		d.findings = append(d.findings, Finding{f.severity, f.check, about, f.message, f.fix})
	}
}

func (d *doctor) examine(ctx context.Context) error {
	settings, err := readDurability(ctx, d.db)
	if err != nil {
		return err
	}
	d.report("postgres", "Postgres", "commits are durable", postgresFaults(settings)...)

	unusable := schema.Check(ctx, d.db)
	if unusable != nil && !errors.Is(unusable, pg.ErrUnusable) {
		return unusable
	}
	d.report("schema_version", "schema "+d.db.Schema(), "it has all that this release needs",
		fault{unusable != nil, Problem, "schema_version", fmt.Sprint(unusable), "Check the database and the schema's name, and run `semel migrate`."})
	if unusable != nil {
		return nil
	}

	if err := d.examineCopies(ctx); err != nil {
		return err
	}

	status, err := d.Status(ctx)
	if err != nil {
		return err
	}
	d.examineAttendance(status)
	d.examinePauses(status)
	unsent, stuck := status.Outbox.Unsent, status.Outbox.Stuck
	lag := status.At.Sub(unsent.Oldest).Round(time.Second)
	d.report("outbox", "outbox", "no message is stuck or late",
		fault{stuck.Count > 0, Warning, "outbox_stuck", "it has " + text.Count(stuck.Count, "stuck message"),
			"See `semel list messages --state stuck`."},
		fault{stuck.Count == 0 && unsent.Count > 0 && lag > idleOutbox, Warning, "outbox_lag", fmt.Sprintf("a message has waited %s to be sent", lag),
			"Check that a worker or a relay is running, and can reach the broker."})
	if err := d.examineLosses(ctx); err != nil {
		return err
	}
	d.examineQueues(status)
	d.examineSchedules(status.Schedules)
	if err := d.examinePurging(ctx); err != nil {
		return err
	}
	if err := d.examineHoldback(ctx); err != nil {
		return err
	}
	return d.examineBroker(ctx)
}

func postgresFaults(s durability) []fault {
	const lost = "a crash of the server can lose commits whose messages were acked"
	waits := s.SynchronousStandbys != "" && s.SynchronousCommit != "local"
	return []fault{
		{!s.Fsync, Problem, "fsync", "fsync is off, so " + lost, "Set fsync = on."},
		{!s.FullPageWrites, Warning, "full_page_writes", "full_page_writes is off, so a power cut can corrupt the tables",
			"Set full_page_writes = on, unless the storage never tears a page."},
		{len(s.Unlogged) > 0, Problem, "unlogged", "a crash empties the unlogged tables " + strings.Join(s.Unlogged, ", "),
			"ALTER TABLE … SET LOGGED for each."},
		{s.InRecovery, Problem, "standby", "this server is a standby, and takes no writes", "Connect to the primary."},
		{s.Standbys > 0 && !waits, Warning, "async_standby", "commits do not wait for a standby, so a failover can lose some whose messages were acked",
			"Set synchronous_standby_names and synchronous_commit = on, if you fail over to a standby."},
	}
}
