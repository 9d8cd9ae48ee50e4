package main

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"os/user"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/semel/semel/admin"
	"github.com/semel/semel/internal/kit/text"
)

// shownTargets is how many targets a table lists. --json has them all.
const shownTargets = 20

// actionRun is a command that changes something: preview, confirm, act, report.
type actionRun struct {
	admin.Request
	yes, asJSON bool
}

// newAction completes cmd, which has its name and help.
func newAction(s *servers, action admin.Action, cmd *cobra.Command) (*cobra.Command, *actionRun) {
	r := &actionRun{Request: admin.Request{Action: action}}
	cmd.Use += " [REF...]"
	addFilterFlags(cmd, action.Kind(), &r.Filter)
	addJSONFlag(cmd, &r.asJSON)
	flags := cmd.Flags()
	flags.BoolVar(&r.All, "all", false, "take all, with no filter")
	flags.BoolVar(&r.DryRun, "dry-run", false, "show what would be done, and change nothing")
	flags.BoolVarP(&r.yes, "yes", "y", false, "do not ask for confirmation")
	addActorFlag(cmd, &r.Actor)
	flags.StringVar(&r.Note, "note", "", "why, for the audit")
	cmd.RunE = func(cmd *cobra.Command, refs []string) error {
		r.Filter.Refs, r.Actor = refs, actorOr(r.Actor)
		var noBroker func(error) error
		if r.Action == admin.Republish {
			noBroker = func(err error) error { return err }
		}
		return s.operate(cmd.Context(), noBroker, func(a *admin.Admin) error { return r.run(cmd, a) })
	}
	return cmd, r
}

func addActorFlag(cmd *cobra.Command, actor *string) {
	cmd.Flags().StringVar(actor, "actor", "", "who acts, for the audit (default $SEMEL_ACTOR, or user@host)")
}

// actorOr is the actor that the flag gave, or else the default.
func actorOr(given string) string { return cmp.Or(given, os.Getenv("SEMEL_ACTOR"), localActor()) }

func localActor() string {
	name := "unknown"
	if u, err := user.Current(); err == nil {
		name = u.Username
	}
	host, _ := os.Hostname()
	return name + "@" + host
}

func (r *actionRun) run(cmd *cobra.Command, a *admin.Admin) error {
	ctx, request := cmd.Context(), r.Request
	if !r.yes && !r.DryRun {
		request.DryRun = true
		preview, err := a.Do(ctx, request)
		if err != nil {
			return err
		}
		if preview.Applied == 0 {
			return r.report(cmd, preview)
		}
		if err := confirm(cmd, resultSheet(preview)); err != nil {
			return err
		}
		request.DryRun, request.Preview = false, preview
	}
	request.Progress = progressTo(cmd.ErrOrStderr())
	result, err := a.Do(ctx, request)
	if result == nil {
		return err
	}
	reported := r.report(cmd, result) // Also after an error, to tell how far it got.
	return cmp.Or(err, reported)
}

// progressTo reports about once a second, and not at all for a single batch.
func progressTo(out io.Writer) func(done, total int) {
	var last time.Time
	return func(done, total int) {
		if done < total && time.Since(last) >= time.Second || done == total && !last.IsZero() {
			last = time.Now()
			_, _ = fmt.Fprintf(out, "%d of %d\n", done, total)
		}
	}
}

func confirm(cmd *cobra.Command, preview *sheet) error {
	out := cmd.ErrOrStderr()
	if err := preview.print(out); err != nil {
		return err
	}
	_, _ = fmt.Fprint(out, "Go ahead? [y/N] ")
	answers := make(chan string, 1)
	go func() { // A read cannot be interrupted, and the command must be.
		answer, _ := bufio.NewReader(io.LimitReader(cmd.InOrStdin(), 100)).ReadString('\n')
		answers <- answer
	}()
	select {
	case answer := <-answers:
		if !strings.HasSuffix(answer, "\n") {
			_, _ = fmt.Fprintln(out)
		}
		if slices.Contains([]string{"y", "yes"}, strings.ToLower(strings.TrimSpace(answer))) {
			return nil
		}
		return errors.New("not confirmed, so nothing was changed; a script passes --yes")
	case <-cmd.Context().Done():
		return context.Cause(cmd.Context())
	}
}

func (r *actionRun) report(cmd *cobra.Command, result *admin.Result) (err error) {
	if r.asJSON {
		err = printJSON(cmd.OutOrStdout(), result)
	} else if len(result.Targets) > 0 {
		err = resultSheet(result).print(cmd.OutOrStdout())
	}
	kind := r.Action.Kind()
	switch {
	case err != nil:
		return err
	case !slices.ContainsFunc(result.Targets, func(t admin.Target) bool { return t.State != "" }):
		return &exitError{exitNoMatch, fmt.Errorf("no %s matches; `semel list %ss` shows the refs, and --key takes a key", kind, kind)}
	case slices.ContainsFunc(result.Targets, func(t admin.Target) bool { return t.Skipped != "" && t.Skipped != admin.SkippedInStream }):
		return &exitError{status: exitAttention}
	}
	return nil
}

func resultSheet(result *admin.Result) *sheet {
	s, skipped := newSheet(), map[string]int{}
	targets := slices.Clone(result.Targets)
	slices.SortStableFunc(targets, func(a, b admin.Target) int { return min(len(a.Skipped), 1) - min(len(b.Skipped), 1) })
	s.section("KEY", "CONSUMER", "WHAT", "STATE", "REASON", "SKIPPED")
	for i, t := range targets {
		if t.Skipped != "" {
			skipped[t.Skipped]++
		}
		key := shownKey(t.Scope, t.Key)
		if t.State == "" {
			key = "ref " + t.Ref
		}
		if i < shownTargets {
			s.row(key, t.Consumer, t.What, t.State, t.Reason, t.Skipped)
		}
	}
	if more := len(targets) - shownTargets; more > 0 {
		s.row(fmt.Sprintf("… and %d more", more))
	}
	for _, t := range targets[:min(len(targets), shownTargets)] {
		if t.Rewind != nil {
			addRewind(s, t)
		}
		if t.Skipped == "" && !t.EffectiveAt.IsZero() {
			s.section(fmt.Sprintf("%s: the call may yet land, so this takes effect at %s, in %s.",
				shownKey(t.Scope, t.Key), t.EffectiveAt.UTC().Format(time.RFC3339), shownAge(t.EffectiveAt, result.At)))
		}
	}
	verb := "applied"
	if result.DryRun {
		verb = "would apply"
	}
	s.section(fmt.Sprintf("%s: %s to %s.", result.Action, verb, text.Count(result.Applied, string(result.Action.Kind()))))
	for _, why := range slices.Sorted(maps.Keys(skipped)) {
		s.row(fmt.Sprintf("Skipped %d: %s.", skipped[why], why))
	}
	return s
}
