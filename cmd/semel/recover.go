package main

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/semel/semel/admin"
)

func recoverCommand(s *servers) *cobra.Command {
	var request admin.RecoverRequest
	var yes, asJSON bool
	cmd := &cobra.Command{
		Use:   "recover",
		Short: "Redo the tasks that Postgres lost in a restore or a failover",
		Long: `Rewind each consumer that has lost commits to the last beat that Postgres still
has, and end the alarm. Workers then run the lost tasks again, and treat their
outside calls as unknown, so that none is made twice. They may be running.

It exits with status 3 if a stream cannot bring all of its tasks back.`,
		Example: `  semel recover --dry-run`,
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			request.Actor = cmp.Or(request.Actor, os.Getenv("SEMEL_ACTOR"), localActor())
			return s.operate(cmd.Context(), func(err error) error { return err }, func(a *admin.Admin) error {
				if !yes && !request.DryRun {
					if err := confirmRecovery(cmd, a, &request); err != nil {
						return err
					}
				}
				recovered, err := a.Recover(cmd.Context(), request)
				if err != nil && len(recovered) == 0 {
					return err
				}
				if asJSON {
					err = errors.Join(err, printJSON(cmd.OutOrStdout(), recovered))
				} else {
					err = errors.Join(err, recoverySheet(recovered, request.DryRun).print(cmd.OutOrStdout()))
				}
				if err == nil && slices.ContainsFunc(recovered, func(r admin.Recovery) bool { return r.Shortfall != "" }) {
					return &exitError{status: exitAttention}
				}
				return err
			})
		},
	}
	addJSONFlag(cmd, &asJSON)
	flags := cmd.Flags()
	flags.BoolVar(&request.DryRun, "dry-run", false, "show what would be done, and change nothing")
	flags.BoolVar(&request.NoRewind, "no-rewind", false, "only end the alarm, and leave the lost tasks lost")
	flags.BoolVarP(&yes, "yes", "y", false, "do not ask for confirmation")
	flags.StringVar(&request.Actor, "actor", "", "who acts, for the audit (default $SEMEL_ACTOR, or user@host)")
	flags.StringVar(&request.Note, "note", "", "why, for the audit")
	return cmd
}

// confirmRecovery makes the request a dry run if there is nothing to confirm.
func confirmRecovery(cmd *cobra.Command, a *admin.Admin, request *admin.RecoverRequest) error {
	preview, err := a.Recover(cmd.Context(), admin.RecoverRequest{DryRun: true, NoRewind: request.NoRewind})
	if len(preview) == 0 {
		request.DryRun = true
		return err
	}
	request.Preview = preview
	shown := recoverySheet(preview, true)
	if err != nil {
		shown.section("Left out: " + err.Error())
	}
	return confirm(cmd, shown)
}

func recoverySheet(recovered []admin.Recovery, dryRun bool) *sheet {
	s := newSheet()
	if len(recovered) == 0 {
		s.section("Postgres has lost no commits that need recovering.")
		return s
	}
	s.section("CONSUMER", "INTACT UNTIL", "DELIVERED AGAIN")
	for _, r := range recovered {
		from := "nothing"
		if r.From > 0 {
			from = fmt.Sprint("from sequence ", r.From)
		}
		s.row(r.Consumer, intactUntil(r.Loss), from)
	}
	for _, r := range recovered {
		if r.Shortfall != "" {
			s.section("Not all of " + r.Consumer + " comes back: " + r.Shortfall + ".")
		}
	}
	if dryRun {
		s.section("Nothing has been changed yet.")
	} else {
		s.section("The alarm is off. Watch `semel status` for tasks that are held.")
	}
	return s
}

func intactUntil(l admin.Loss) string {
	if l.SurvivedAt.IsZero() {
		return "an unknown time"
	}
	return l.SurvivedAt.UTC().Format(time.RFC3339)
}
