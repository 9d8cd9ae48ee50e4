package main

import (
	"github.com/spf13/cobra"

	"github.com/semel/semel/admin"
)

func approveCommand(s *servers) *cobra.Command {
	cmd, _ := newAction(s, admin.Approve, &cobra.Command{
		Use:     "approve",
		Short:   "Let held look-alikes be called",
		Long:    `Say that held look-alikes are meant. Their tasks wake and make the calls.`,
		Example: `  semel approve --key trip-5 --note 'a second seat'`,
	})
	return cmd
}
