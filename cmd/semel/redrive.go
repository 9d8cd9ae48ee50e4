package main

import (
	"github.com/spf13/cobra"

	"github.com/semel/semel/admin"
)

func redriveCommand(s *servers) *cobra.Command {
	cmd, r := newAction(s, admin.Redrive, &cobra.Command{
		Use:   "redrive",
		Short: "Run parked tasks again",
		Long: `Run parked tasks again, with fresh attempts. Only their own consumer sees them,
and effects that are done are replayed, not repeated.

A held task is redriven only if it is selected by ref, key or reason.`,
		Example: `  semel redrive --key order-17
  semel redrive --state dead --error 'connection refused' --spread 10m`,
	})
	cmd.Flags().DurationVar(&r.Spread, "spread", 0, "make the tasks due evenly over this time")
	return cmd
}
