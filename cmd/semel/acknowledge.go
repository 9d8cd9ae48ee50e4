package main

import (
	"github.com/spf13/cobra"

	"github.com/semel/semel/admin"
)

func acknowledgeCommand(s *servers) *cobra.Command {
	cmd, _ := newAction(s, admin.Acknowledge, &cobra.Command{
		Use:   "acknowledge",
		Short: "Say that calls which stand after a cancel have been dealt with",
		Long: `A cancel cannot reverse a call that has no Undo, so such a call needs attention.
Acknowledge it once you have reversed it by hand, or decided that it may stand.`,
		Example: `  semel acknowledge --key refund-17 --note 'the customer has paid it back'`,
	})
	return cmd
}
