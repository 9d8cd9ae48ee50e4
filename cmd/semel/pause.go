package main

import (
	"context"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/semel/semel/admin"
	"github.com/semel/semel/internal/kit/text"
)

// pauseRun is `semel pause` or `semel resume`.
type pauseRun struct {
	admin.PauseRequest
	do func(*admin.Admin, context.Context, admin.PauseRequest) (*admin.PauseResult, error)
	// The sentences for a preview, a change and no change, each about what is paused.
	would, did, unchanged string
	yes, asJSON           bool
}

func pauseCommand(s *servers) *cobra.Command {
	r := &pauseRun{
		do: (*admin.Admin).Pause, would: "This would pause %s.", did: "Paused %s. Every copy heeds that within 2 seconds.",
		unchanged: "Nothing changed: %s was already paused.",
	}
	cmd := r.command(s, &cobra.Command{
		Use:   "pause",
		Short: "Stop a consumer, one of its scopes or subjects, or an effect",
		Long: `Stop a consumer, one of its scopes or subjects, or an effect, until it is resumed.
No such task starts, and a running one makes no new call. No attempt is spent.`,
		Example: "  semel pause --consumer refunds --scope acme --note 'wrong prices'\n  semel pause --effect charge --yes",
	})
	cmd.Flags().BoolVar(&r.Force, "force", false, "pause a consumer, subject or effect that is not known yet")
	return cmd
}

func resumeCommand(s *servers) *cobra.Command {
	r := &pauseRun{do: (*admin.Admin).Resume, would: "This would resume %s.", did: "Resumed %s.", unchanged: "Nothing changed: no operator has paused %s."}
	return r.command(s, &cobra.Command{Use: "resume", Short: "End the pause that was begun with the same flags"})
}

func (r *pauseRun) command(s *servers, cmd *cobra.Command) *cobra.Command {
	flags := cmd.Flags()
	flags.StringVar(&r.Consumer, "consumer", "", "the consumer's `name`; an effect needs none, and is then meant in all")
	flags.StringVar(&r.Scope, "scope", "", "only this tenant")
	flags.StringVar(&r.Subject, "subject", "", "only this subject, which may have the wildcards * and >")
	flags.StringVar(&r.Effect, "effect", "", "only the calls of the effect with this `name`")
	flags.BoolVar(&r.DryRun, "dry-run", false, "show what would be done, and change nothing")
	flags.BoolVarP(&r.yes, "yes", "y", false, "do not ask for confirmation")
	flags.StringVar(&r.Note, "note", "", "why, for the audit")
	addActorFlag(cmd, &r.Actor)
	addJSONFlag(cmd, &r.asJSON)
	cmd.Args = cobra.NoArgs
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		for _, name := range []string{"consumer", "scope", "subject", "effect"} {
			if flag := flags.Lookup(name); flag.Changed && flag.Value.String() == "" { // Likely an unset variable.
				return &exitError{exitUsage, fmt.Errorf("--%s is empty, which would mean all; leave it out if that is meant", name)}
			}
		}
		r.Actor = actorOr(r.Actor)
		return s.operate(cmd.Context(), nil, func(a *admin.Admin) error { return r.run(cmd, a) })
	}
	return cmd
}

func (r *pauseRun) run(cmd *cobra.Command, a *admin.Admin) error {
	if !r.yes && !r.DryRun {
		request := r.PauseRequest
		request.DryRun = true
		preview, err := r.do(a, cmd.Context(), request)
		if err != nil {
			return err
		}
		if !preview.Changed {
			return r.report(cmd, preview)
		}
		if err := confirm(cmd, r.sheet(preview)); err != nil {
			return err
		}
	}
	result, err := r.do(a, cmd.Context(), r.PauseRequest)
	if err != nil {
		return err
	}
	return r.report(cmd, result)
}

func (r *pauseRun) report(cmd *cobra.Command, result *admin.PauseResult) error {
	if r.asJSON {
		return printJSON(cmd.OutOrStdout(), result)
	}
	return r.sheet(result).print(cmd.OutOrStdout())
}

func (r *pauseRun) sheet(result *admin.PauseResult) *sheet {
	s, sentence := newSheet(), r.did
	switch {
	case !result.Changed:
		sentence = r.unchanged
	case result.DryRun:
		sentence = r.would
	}
	s.row(fmt.Sprintf(sentence, result.What))
	if result.Changed {
		s.row(fmt.Sprintf("It has %s in Postgres, besides any in the stream.", text.Count(result.Tasks, "task")))
	}
	for _, other := range result.Others {
		s.row("Still paused: " + other.What() + ".")
	}
	return s
}

// addPauses says what is paused, in Semel or in NATS.
func (s *sheet) addPauses(status *admin.Status) {
	for _, p := range status.Paused {
		switch {
		case p.Actor == "":
			s.row(fmt.Sprintf("Paused: %s, after %s in a row; the next trial is in %s.", p.Name, text.Count(p.Unknowns, "unknown"), shownAge(p.Until, status.At)))
		case p.Note == "":
			s.row(fmt.Sprintf("Paused: %s, by %s, for %s. `semel resume` ends that.", p.What(), p.Actor, shownAge(status.At, p.Since)))
		default:
			s.row(fmt.Sprintf("Paused: %s, by %s, for %s: %s", p.What(), p.Actor, shownAge(status.At, p.Since), text.Clip(p.Note, 200)))
		}
	}
	for _, c := range status.Consumers {
		if !c.DurablePausedUntil.IsZero() {
			s.row(fmt.Sprintf("The durable of %s is paused in NATS until %s UTC. Its queued, retrying and woken tasks go on, and make calls: `semel pause --consumer %[1]s` stops those too.",
				c.Name, shownTime(c.DurablePausedUntil)))
		}
	}
}
