package main

import (
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/semel/semel/admin"
	"github.com/semel/semel/internal/kit/text"
)

func scheduleCommand(s *servers) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "schedule",
		Short: "Set, list and delete schedules, which start a task at each tick",
		Args:  cobra.NoArgs,
		RunE:  func(cmd *cobra.Command, _ []string) error { return cmd.Help() },
	}
	cmd.AddCommand(scheduleSetCommand(s), scheduleListCommand(s), scheduleDeleteCommand(s))
	return cmd
}

// scheduleChange has the flags that set and delete share.
type scheduleChange struct {
	scope, actor, note string
	asJSON             bool
}

func (c *scheduleChange) add(cmd *cobra.Command) {
	addJSONFlag(cmd, &c.asJSON)
	addActorFlag(cmd, &c.actor)
	cmd.Flags().StringVar(&c.scope, "scope", "", "the schedule's scope, which its tasks have too (default: the empty one)")
	cmd.Flags().StringVar(&c.note, "note", "", "why, for the audit")
	cmd.ValidArgsFunction = cobra.NoFileCompletions
}

func (c *scheduleChange) report(cmd *cobra.Command, outcome string, s *admin.Schedule) error {
	if c.asJSON {
		return printJSON(cmd.OutOrStdout(), struct {
			Outcome string `json:"outcome"`
			*admin.Schedule
		}{outcome, s})
	}
	shown := scheduleSheet(*s)
	shown.section(fmt.Sprintf("The %s is %s.", text.Schedule(s.Scope, s.Name), outcome))
	return shown.print(cmd.OutOrStdout())
}

func scheduleSetCommand(s *servers) *cobra.Command {
	var wanted admin.Schedule
	var change scheduleChange
	cmd := &cobra.Command{
		Use:   "set NAME [JSON] --cron SPEC --subject SUBJECT",
		Short: "Add a schedule or replace its settings, and print its next tick",
		Long: `Add a schedule, or replace all the settings of the one with this name. Setting it as
it is changes nothing. JSON is the payload of each task, and {} by default.`,
		Example: `  semel schedule set digest --cron '0 9 * * MON-FRI' --zone America/New_York --subject tasks.digest '{"to":"team"}'
  semel schedule set poll --cron '@every 30s' --latest-only --subject tasks.poll`,
		Args: cobra.RangeArgs(1, 2),
		RunE: func(cmd *cobra.Command, args []string) error {
			wanted.Scope, wanted.Name, wanted.Payload = change.scope, args[0], admin.Data(append(args, "{}")[1])
			return s.operate(cmd.Context(), nil, func(a *admin.Admin) error {
				changed, err := a.SetSchedule(cmd.Context(), wanted, actorOr(change.actor), change.note)
				if err != nil {
					return err
				}
				set, err := findSchedule(cmd, a, wanted.Scope, wanted.Name)
				if err != nil {
					return err
				}
				if !changed {
					return change.report(cmd, "unchanged", set)
				}
				return change.report(cmd, "set", set)
			})
		},
	}
	change.add(cmd)
	flags := cmd.Flags()
	flags.StringVar(&wanted.Cron, "cron", "", "a cron expression, or an interval such as '@every 10m' (required)")
	flags.StringVar(&wanted.Zone, "zone", "UTC", "the expression's time zone, such as Europe/Paris")
	flags.StringVar(&wanted.Subject, "subject", "", "the subject of each task (required)")
	flags.BoolVar(&wanted.LatestOnly, "latest-only", false, "skip a tick if a later one is due too")
	flags.BoolVar(&wanted.Overlap, "overlap", false, "send a tick even if the one before is unfinished")
	_ = errors.Join(cmd.MarkFlagRequired("cron"), cmd.MarkFlagRequired("subject")) // Both exist.
	return cmd
}

func findSchedule(cmd *cobra.Command, a *admin.Admin, scope, name string) (*admin.Schedule, error) {
	found, err := a.Schedule(cmd.Context(), scope, name)
	if err == nil && found == nil {
		err = &exitError{exitNoMatch, fmt.Errorf("there is no %s; `semel schedule list` shows them, with their scopes", text.Schedule(scope, name))}
	}
	return found, err
}

func scheduleDeleteCommand(s *servers) *cobra.Command {
	var change scheduleChange
	var yes bool
	cmd := &cobra.Command{
		Use:   "delete NAME",
		Short: "Delete a schedule, and skip the ticks that it has not sent",
		Args:  cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			return s.operate(cmd.Context(), nil, func(a *admin.Admin) error {
				found, err := findSchedule(cmd, a, change.scope, args[0])
				if err == nil && !yes {
					preview := scheduleSheet(*found)
					preview.section("delete: would skip its next tick and all after that. Those that it has sent still run.")
					err = confirm(cmd, preview)
				}
				if err != nil {
					return err
				}
				if _, err := a.DeleteSchedule(cmd.Context(), found.Scope, found.Name, actorOr(change.actor), change.note); err != nil {
					return err
				}
				return change.report(cmd, "deleted", found)
			})
		},
	}
	change.add(cmd)
	cmd.Flags().BoolVarP(&yes, "yes", "y", false, "do not ask for confirmation")
	return cmd
}

func scheduleListCommand(s *servers) *cobra.Command {
	var scope string
	var asJSON bool
	cmd := &cobra.Command{
		Use:   "list",
		Short: "List all schedules, with their last and next ticks",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			var only *string
			if cmd.Flags().Changed("scope") {
				only = &scope
			}
			return s.operate(cmd.Context(), nil, func(a *admin.Admin) error {
				all := admin.List[admin.Schedule]{Items: []admin.Schedule{}}
				for more := true; more; more = all.Next != "" {
					page, err := a.Schedules(cmd.Context(), only, admin.Page{After: all.Next, Limit: 1000})
					if err != nil {
						return err
					}
					all.Items, all.Next = append(all.Items, page.Items...), page.Next
				}
				if asJSON {
					return printJSON(cmd.OutOrStdout(), all)
				}
				return scheduleSheet(all.Items...).print(cmd.OutOrStdout())
			})
		},
	}
	addJSONFlag(cmd, &asJSON)
	cmd.Flags().StringVar(&scope, "scope", "", "only those of this scope")
	return cmd
}

func scheduleSheet(schedules ...admin.Schedule) *sheet {
	s := newSheet()
	if len(schedules) == 0 {
		s.row("No schedule is set.")
		return s
	}
	s.section("NAME", "CRON", "ZONE", "SUBJECT", "LAST TICK", "NEXT TICK", "STUCK")
	for _, each := range schedules {
		var last string
		if !each.Last.IsZero() {
			last = each.Last.Format(time.RFC3339)
		}
		s.row(shownKey(each.Scope, each.Name), each.Cron, each.Zone, each.Subject, last, each.Next.Format(time.RFC3339), each.Stuck)
	}
	return s
}

// addSchedules is their part of the status.
func (s *sheet) addSchedules(summary admin.ScheduleSummary) {
	if summary.Count == 0 {
		return
	}
	s.section(fmt.Sprintf("Schedules: %d set, %d stuck.", summary.Count, summary.StuckCount))
	for _, stuck := range summary.Stuck {
		s.row(fmt.Sprintf("The %s is stuck: %s. %s", text.Schedule(stuck.Scope, stuck.Name), text.Clip(stuck.Problem, 200), stuck.Remedy))
	}
}
