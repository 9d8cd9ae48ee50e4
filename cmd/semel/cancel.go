package main

import (
	"github.com/spf13/cobra"

	"github.com/semel/semel/admin"
)

func cancelCommand(s *servers) *cobra.Command {
	var request admin.CancelRequest
	var key keyFlags
	var yes bool
	ask := func(cmd *cobra.Command, a *admin.Admin) error {
		state, err := a.State(cmd.Context(), request.Scope, request.Key)
		if err != nil {
			return err
		}
		if request.Preview, err = a.PreviewCancel(cmd.Context(), request.Scope, request.Key); err != nil {
			return err
		}
		preview := stateSheet(request.Scope, request.Key, state)
		preview.section("cancel: would stop this key's task and its children, now or when it arrives, and undo their effects that have an Undo.")
		for _, call := range request.Preview.Standing {
			preview.row(call.String())
		}
		return confirm(cmd, preview)
	}
	cmd := &cobra.Command{
		Use:   "cancel KEY",
		Short: "Cancel a task and its children, and print what became of that",
		Long: `Cancel the task with this key, whether it is running, parked, waiting or yet to
arrive. A worker undoes its effects. A call with no Undo stands, and then needs
attention. The exit status is 0 for each receipt.`,
		Example: `  semel cancel refund-17 --reason 'the customer withdrew'`,
		Args:    cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			request.Scope, request.Key, request.Actor, request.EmptyScope = key.scope, args[0], actorOr(request.Actor), true
			return s.operate(cmd.Context(), nil, func(a *admin.Admin) error {
				if err := checkScope(cmd, a, request.Key); err != nil {
					return err
				}
				if !yes {
					if err := ask(cmd, a); err != nil {
						return err
					}
				}
				receipt, err := a.Cancel(cmd.Context(), request)
				if err != nil {
					return err
				}
				return key.printReceipt(cmd, receipt)
			})
		},
	}
	key.add(cmd)
	addActorFlag(cmd, &request.Actor)
	cmd.Flags().BoolVarP(&yes, "yes", "y", false, "do not ask for confirmation")
	cmd.Flags().StringVar(&request.Reason, "reason", "", "why, for the task and the audit")
	return cmd
}
