package main

import (
	"github.com/spf13/cobra"

	"github.com/semel/semel/admin"
)

func discardCommand(s *servers) *cobra.Command {
	cmd, _ := newAction(s, admin.Discard, &cobra.Command{
		Use:   "discard",
		Short: "Give up parked tasks, and undo nothing",
		Long: `Give up parked tasks and delete their stored messages. Nothing is undone, and
a later copy of a task is absorbed as a duplicate. Discarding a conflict leaves
the key's first task as it is.

A task with an unknown effect is skipped until that is resolved.`,
		Example: `  semel discard --reason conflict --key order-17 --note 'sent again as order-18'`,
	})
	return cmd
}
