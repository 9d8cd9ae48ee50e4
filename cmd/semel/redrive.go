package main

import (
	"errors"

	"github.com/spf13/cobra"

	"github.com/semel/semel/admin"
)

func redriveCommand(s *servers) *cobra.Command {
	cmd, r := newAction(s, admin.Redrive, &cobra.Command{
		Use:   "redrive",
		Short: "Run parked tasks again",
		Long: `Run parked tasks again, with fresh attempts. Only their own consumer sees them,
and effects that are done are replayed, not repeated.

A held task is redriven only if it is selected by ref, key or reason.

--from forgets the memos and failures from a step on, so that those steps run
again. The calls and messages from there on stand, and the task may pass them
by. Check in the preview that the new path does not do the same in another way.`,
		Example: `  semel redrive --key order-17
  semel redrive --state dead --error 'connection refused' --spread 10m
  semel redrive --key order-17 --from 'charge (deposit)'`,
	})
	cmd.Flags().DurationVar(&r.Spread, "spread", 0, "make the tasks due evenly over this time")
	cmd.Flags().Func("from", "forget the memos and failures from this `step` on", func(value string) error {
		if r.From = value; value == "" {
			return errors.New("it is empty")
		}
		return nil
	})
	return cmd
}

// addRewind shows what a redrive from a step does to a task. It leaves out no call that stands.
func addRewind(s *sheet, t admin.Target) {
	s.section(shownKey(t.Scope, t.Key) + ", from " + t.Rewind.From + ":")
	add := func(fate string, steps []string) {
		for _, step := range steps {
			s.row("  "+fate, step)
		}
	}
	add("forgotten", t.Rewind.Forgotten)
	add("tried again", t.Rewind.Retried)
	add("stands", t.Rewind.Standing)
}
