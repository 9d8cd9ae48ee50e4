package main

import (
	"context"
	"errors"

	"github.com/spf13/cobra"

	"github.com/semel/semel"
	"github.com/semel/semel/admin"
	"github.com/semel/semel/internal/kit/text"
	"github.com/semel/semel/tasks"
)

func signalCommand(s *servers) *cobra.Command {
	return givingCommand(s, (*admin.Admin).Signal, "a new id, to answer a wait after another task has taken this signal", &cobra.Command{
		Use:   "signal KEY NAME JSON",
		Short: "Send a signal to a task, and print what became of it",
		Long: `Send a signal to the task with this key. The receipt is stored, delivered,
duplicate, conflict or late, and the exit status is 0 for each.`,
		Example: `  semel signal refund-17 approval '{"approved":true}'`,
	})
}

func sendCommand(s *servers) *cobra.Command {
	return givingCommand(s, (*admin.Admin).Send, "the message's id, which tells a retry from a new message (required)", &cobra.Command{
		Use:   "send KEY MAILBOX JSON --id ID",
		Short: "Add a message to a task's mailbox, and print what became of it",
		Long: `Add a message to a mailbox of the task with this key. The receipt is stored,
delivered, duplicate, conflict or late, and the exit status is 0 for each.`,
		Example: `  semel send chat-17 chat '{"text":"hello"}' --id m1`,
	})
}

type giver func(*admin.Admin, context.Context, admin.SignalRequest) (tasks.Receipt, error)

// givingCommand completes a command that gives a payload to a key, under a name.
func givingCommand(s *servers, give giver, idUsage string, cmd *cobra.Command) *cobra.Command {
	var request admin.SignalRequest
	var key keyFlags
	cmd.Args = cobra.ExactArgs(3)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		request.Scope, request.Key, request.Name, request.Payload = key.scope, args[0], args[1], []byte(args[2])
		request.Actor, request.EmptyScope = actorOr(request.Actor), true
		return s.operate(cmd.Context(), nil, func(a *admin.Admin) error {
			if err := checkScope(cmd, a, request.Key); err != nil {
				return err
			}
			receipt, err := give(a, cmd.Context(), request)
			if err != nil {
				return err
			}
			return key.printReceipt(cmd, receipt)
		})
	}
	key.add(cmd)
	addActorFlag(cmd, &request.Actor)
	cmd.Flags().StringVar(&request.ID, "id", "", idUsage)
	cmd.Flags().StringVar(&request.Note, "note", "", "why, for the audit")
	return cmd
}

// keyFlags are the flags of the commands that address one key.
type keyFlags struct {
	scope  string
	asJSON bool
}

func (f *keyFlags) add(cmd *cobra.Command) {
	addJSONFlag(cmd, &f.asJSON)
	cmd.Flags().StringVar(&f.scope, "scope", "", "the key's scope (default: the empty one)")
	cmd.ValidArgsFunction = cobra.NoFileCompletions
}

func (f *keyFlags) printReceipt(cmd *cobra.Command, receipt tasks.Receipt) error {
	if f.asJSON {
		return printJSON(cmd.OutOrStdout(), receipt)
	}
	s := newSheet()
	s.row(string(receipt.Status) + ": " + text.ReceiptMeaning(cmd.Name(), string(receipt.Status), receipt.HandedOn, receipt.Committed, receipt.WaitOpen))
	return s.print(cmd.OutOrStdout())
}

// checkScope refuses a key whose --scope seems to be forgotten.
func checkScope(cmd *cobra.Command, a *admin.Admin, key string) error {
	if cmd.Flags().Changed("scope") || (semel.Identity{Key: key}).Validate() != nil { // The command says what is wrong with the key.
		return nil
	}
	err := a.CheckEmptyScope(cmd.Context(), key)
	if errors.Is(err, admin.ErrInvalid) {
		return &exitError{exitNoMatch, errors.New(err.Error() + " with --scope, or --scope '' for the empty one")}
	}
	return err
}
