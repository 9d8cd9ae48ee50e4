package main

import (
	"errors"

	"github.com/spf13/cobra"

	"github.com/semel/semel/admin"
)

func resolveCommand(s *servers) *cobra.Command {
	cmd, r := newAction(s, admin.ResolveDone, &cobra.Command{
		Use:   "resolve",
		Short: "Say whether unknown effects happened",
		Long: `Record what the provider says about unknown effects, and wake their tasks.

With --done the call is not made again, and the handler gets --output, which
must fit its type. With --absent it is made again, once its Settle is over.
A rejected undo is resolved too: --done if it was undone by hand, and --absent
to try again.`,
		Example: `  semel list effects
  semel resolve --key trip-4 --done --output '{"id":"ch_81"}'`,
	})
	var done, absent bool
	flags := cmd.Flags()
	flags.BoolVar(&done, "done", false, "the call happened")
	flags.BoolVar(&absent, "absent", false, "the call did not happen")
	flags.Func("output", "what the call returned, as `JSON`", func(value string) error {
		if r.Output = []byte(value); value == "" {
			return errors.New("it is empty")
		}
		return nil
	})
	cmd.PreRunE = func(*cobra.Command, []string) error {
		if done == absent {
			return &exitError{exitUsage, errors.New("give either --done or --absent")}
		}
		if absent {
			r.Action = admin.ResolveAbsent
		}
		return nil
	}
	return cmd
}
