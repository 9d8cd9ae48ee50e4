package main

import (
	"github.com/spf13/cobra"

	"github.com/semel/semel/admin"
)

func retryCommand(s *servers) *cobra.Command {
	cmd, _ := newAction(s, admin.Retry, &cobra.Command{
		Use:   "retry",
		Short: "Try stuck outgoing messages now",
		Long: `Make stuck outgoing messages due now. A relay keeps trying them anyway, ever
less often.`,
		Example: `  semel retry --reason no_stream`,
	})
	return cmd
}
