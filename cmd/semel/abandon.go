package main

import (
	"github.com/spf13/cobra"

	"github.com/semel/semel/admin"
)

func abandonCommand(s *servers) *cobra.Command {
	cmd, _ := newAction(s, admin.Abandon, &cobra.Command{
		Use:   "abandon",
		Short: "Give up parked tasks, and have their effects undone",
		Long: `Give up parked tasks for good. A worker settles their unknown effects and then
undoes those that are done, newest first.`,
		Example: `  semel abandon --key trip-4 --note 'the customer cancelled'`,
	})
	return cmd
}
