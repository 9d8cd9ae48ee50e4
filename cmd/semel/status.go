package main

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"

	"github.com/spf13/cobra"

	"github.com/semel/semel/admin"
	"github.com/semel/semel/internal/kit/text"
)

func statusCommand(s *servers) *cobra.Command {
	var asJSON, check bool
	cmd := &cobra.Command{
		Use:   "status",
		Short: "Show backlogs, parked tasks, the outbox and what needs attention",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			var brokerErr error
			tolerate := func(err error) error { brokerErr = err; return nil }
			return s.operate(cmd.Context(), tolerate, func(a *admin.Admin) error {
				status, err := a.Status(cmd.Context())
				if err != nil {
					return err
				}
				attention := slices.ContainsFunc(status.Attention, func(g admin.Group) bool { return g.NeedsPerson })
				attention = attention || len(status.Losses) > 0 || status.Schedules.NeedsPerson
				for i := range status.Consumers {
					c := &status.Consumers[i]
					if brokerErr != nil && c.Stream != "" {
						c.BrokerError = brokerErr.Error()
					}
					// A backlog with no worker has no age, so any restart would fail the check.
					attention = attention || c.BrokerError != "" || c.Overdue.Count > 0
				}
				if asJSON {
					err = printJSON(cmd.OutOrStdout(), status)
				} else {
					err = statusSheet(status).print(cmd.OutOrStdout())
				}
				if err == nil && check && attention {
					return &exitError{status: exitAttention}
				}
				return err
			})
		},
	}
	addJSONFlag(cmd, &asJSON)
	cmd.Flags().BoolVar(&check, "check", false, "exit with status 3 if anything needs a person, a task is overdue with no live worker, a schedule is stuck, or a backlog is unknown")
	return cmd
}

func statusSheet(status *admin.Status) *sheet {
	level := func(l admin.Level) string {
		if l.Count == 0 {
			return "0"
		}
		return fmt.Sprintf("%d (%s)", l.Count, shownAge(status.At, l.Oldest))
	}
	s := newSheet()
	s.section("CONSUMER", "BACKLOG", "RUNNING", "RETRYING", "HELD", "DEAD", "CONFLICTS", "WAITING", "WORKERS")
	for _, c := range status.Consumers {
		var backlog string
		if c.Backlog != nil {
			backlog = strconv.FormatInt(*c.Backlog, 10)
		} else if c.BrokerError != "" {
			backlog = "?"
		}
		s.row(c.Name, backlog, level(c.Running), level(c.Retrying), level(c.Held), level(c.Dead), level(c.Conflicts), level(c.Waiting), strconv.Itoa(c.Workers))
	}
	unattended := false
	for _, c := range status.Consumers {
		if c.Unattended {
			unattended = true
			s.row(unattendedLine(status, c))
		}
		if c.BrokerError != "" {
			s.row("The backlog of " + c.Name + " is unknown: " + text.Clip(c.BrokerError, 200))
		}
	}
	box := status.Outbox
	s.section(fmt.Sprintf("Outbox: %s unsent, %s stuck, %d delayed, %d sent unverified.", level(box.Unsent), level(box.Stuck), box.Delayed, box.Unverified))
	for _, limit := range status.Limits {
		line := fmt.Sprintf("Limit: %s has put calls off for %s in all; %s in use.", limit.Name, text.Seconds(limit.WaitedSeconds), text.Count(limit.Running, "permit"))
		if !limit.ClosedUntil.IsZero() {
			line += fmt.Sprintf(" Its provider has asked for no calls for %s.", shownAge(limit.ClosedUntil, status.At))
		}
		s.row(line)
	}
	s.addPauses(status)
	for _, l := range status.Losses {
		s.section(fmt.Sprintf("Postgres has lost commits of %s, which is intact until %s. Run `semel recover`.", l.Consumer, intactUntil(l)))
	}
	for _, q := range status.Queues {
		s.addQueue(q, status.At)
	}
	s.addSchedules(status.Schedules)
	if len(status.Attention) == 0 {
		if len(status.Losses) == 0 {
			if !unattended && status.Schedules.StuckCount == 0 {
				s.section("Nothing needs attention.")
			}
		}
		return s
	}
	var reasons []string
	s.section("ATTENTION", "CONSUMER", "STATE", "REASON", "OLDEST")
	for _, g := range status.Attention {
		s.row(text.Count(g.Count, string(g.Kind)), g.Consumer, g.State, g.Reason, shownAge(status.At, g.Oldest))
		if !slices.Contains(reasons, g.Reason) {
			reasons = append(reasons, g.Reason)
		}
	}
	s.section("REASON", "WHAT TO DO")
	for _, reason := range reasons {
		s.row(reason, cmp.Or(admin.Remedy(reason), "It comes from a later release of Semel."))
	}
	return s
}

func unattendedLine(status *admin.Status, c admin.Consumer) string {
	work := "a backlog"
	if c.Overdue.Count > 0 {
		work = text.Count(c.Overdue.Count, "task") + ", the oldest due for " + shownAge(status.At, c.Overdue.Oldest)
	}
	return "The consumer " + c.Name + " has due work and no live worker: " + work + "."
}
