package main

import (
	"github.com/spf13/cobra"

	"github.com/semel/semel/admin"
)

func republishCommand(s *servers) *cobra.Command {
	cmd, _ := newAction(s, admin.Republish, &cobra.Command{
		Use:   "republish",
		Short: "Send again what the broker has lost",
		Long: `Put sent messages back in the outbox, in their old order, after a broker lost
data. Each is first looked up in its stream, and skipped if it is still there.
A relay then sends them under their old keys, so an inbox that had one already
absorbs it.`,
		Example: `  semel republish --stream EVENTS --since 2h --dry-run`,
	})
	return cmd
}
