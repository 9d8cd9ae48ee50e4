package main

import (
	"github.com/spf13/cobra"

	"github.com/semel/semel/admin"
)

func rejectCommand(s *servers) *cobra.Command {
	cmd, _ := newAction(s, admin.Reject, &cobra.Command{
		Use:   "reject",
		Short: "Refuse held look-alikes",
		Long: `Say that held look-alikes are repeats. The calls are never made: their tasks
wake, and the handlers get a permanent error.`,
		Example: `  semel reject --key trip-5 --note 'the same as trip-4'`,
	})
	return cmd
}
