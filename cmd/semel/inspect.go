package main

import (
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/semel/semel/admin"
	"github.com/semel/semel/internal/kit/text"
)

// detailWidth is the most of an error or a payload that inspect shows as text.
const detailWidth = 300

func inspectCommand(s *servers) *cobra.Command {
	var asJSON bool
	var scope string
	cmd := &cobra.Command{
		Use:               "inspect KEY",
		Short:             "Show all that happened to a key, over consumers and hops",
		Args:              cobra.ExactArgs(1),
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, args []string) error {
			return s.operate(cmd.Context(), nil, func(a *admin.Admin) error {
				t, err := a.Inspect(cmd.Context(), scope, args[0])
				if err == nil && len(t.Events) == 0 && len(t.OtherScopes) == 1 && !cmd.Flags().Changed("scope") {
					t, err = a.Inspect(cmd.Context(), t.OtherScopes[0], args[0])
				}
				switch {
				case err != nil:
					return err
				case len(t.Events)+len(t.Children) == 0 && len(t.OtherScopes) > 0:
					return &exitError{exitNoMatch, fmt.Errorf("key %q is not in scope %q; give --scope one of %q", t.Key, t.Scope, t.OtherScopes)}
				case len(t.Events)+len(t.Children) == 0:
					return &exitError{exitNoMatch, fmt.Errorf("nothing is known of key %q: it is still with the broker, was never sent, or has been purged", t.Key)}
				case asJSON:
					return printJSON(cmd.OutOrStdout(), t)
				}
				return timelineSheet(t).print(cmd.OutOrStdout())
			})
		},
	}
	addJSONFlag(cmd, &asJSON)
	cmd.Flags().StringVar(&scope, "scope", "", "the key's scope (default: the empty one, or the only one that has the key)")
	return cmd
}

func timelineSheet(t *admin.Timeline) *sheet {
	s := newSheet()
	for _, line := range [][2]string{
		{"Key", t.Key}, {"Scope", t.Scope}, {"Root", t.Root}, {"Parent", t.Parent}, {"Also in scopes", strings.Join(t.OtherScopes, ", ")},
	} {
		if line[1] != "" {
			s.row(line[0], line[1])
		}
	}
	s.section("TIME (UTC)", "CONSUMER", "HOP", "TOOK", "EVENT")
	for _, e := range t.Events {
		if e.Detail != "" {
			e.Summary += ": " + text.Clip(e.Detail, detailWidth)
		}
		if e.Sender != "" {
			e.Summary += " (from " + e.Sender + ")"
		}
		s.row(shownTime(e.At), e.Consumer, text.Clip(e.Hop, 8), text.Took(e.Seconds), e.Summary)
	}
	if len(t.Children) > 0 {
		s.section("CHILD", "CONSUMER", "STATE", "SUBJECT", "NAME")
	}
	for _, c := range t.Children {
		s.row(c.Key, c.Consumer, c.State, c.Subject, c.Name)
	}
	open := func(kind, ref, state, reason string, actions []admin.Action, body admin.Data) {
		s.section(kind, ref)
		if s.row("State", state); reason != "" {
			s.row("Reason", reason+": "+admin.Remedy(reason))
		}
		s.row("Content", text.Clip(string(body), detailWidth))
		s.row("Actions", strings.NewReplacer(" ", ", ", "-", " --").Replace(strings.Trim(fmt.Sprint(actions), "[]")))
	}
	for _, task := range t.Tasks {
		if open("Task", task.Ref, task.State, task.Reason, task.Actions, task.Payload); task.State == "retrying" {
			s.row("Due (UTC)", shownTime(task.DueAt))
		}
		if task.Behind != nil {
			s.row("Behind", task.Behind.String())
		}
		addWaits(s, task.Waits)
	}
	for _, e := range t.Effects {
		if e.Reason == "" {
			continue
		}
		if open("Effect", e.Ref, e.State, e.Reason, e.Actions, e.Input); e.Resembles != "" {
			s.row("Resembles", e.Resembles+" of key "+e.ResemblesKey)
		}
	}
	for _, m := range t.Messages {
		if m.Reason != "" {
			open("Message", m.Ref, m.State, m.Reason, m.Actions, m.Payload)
		}
	}
	for _, p := range t.Progress {
		s.section(fmt.Sprintf("Progress in %s (%s)", p.Stream, text.Count(p.Events, "event")))
		if p.Cut {
			p.Text = "…" + p.Text
		}
		for line := range strings.Lines(p.Text) {
			s.row("  " + strings.TrimSuffix(line, "\n"))
		}
	}
	if t.Truncated {
		s.section("This key has more history than is shown.")
	}
	return s
}

func addWaits(s *sheet, waits []admin.Wait) {
	for _, w := range waits {
		s.row("Waits for", w.String())
		for _, c := range w.Children {
			line := c.Name + ": " + c.Key + " is " + c.State
			if c.Reason != "" && c.Reason != c.State {
				line += " (" + c.Reason + ")"
			}
			s.row("  Child", line)
		}
	}
}
