package main

import (
	"github.com/spf13/cobra"

	"github.com/semel/semel/admin"
)

func dropCommand(s *servers) *cobra.Command {
	cmd, _ := newAction(s, admin.Drop, &cobra.Command{
		Use:   "drop",
		Short: "Delete stuck outgoing messages",
		Long: `Delete stuck outgoing messages, which are then never sent. Messages that wait
behind them on an ordering key go ahead.`,
		Example: `  semel drop --reason too_large --key order-17`,
	})
	return cmd
}
