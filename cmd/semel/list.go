package main

import (
	"context"
	"fmt"
	"strconv"
	"time"

	"github.com/spf13/cobra"

	"github.com/semel/semel/admin"
	"github.com/semel/semel/internal/kit/text"
)

func listCommand(s *servers) *cobra.Command {
	tasks := func(use, short string) *cobra.Command {
		return listOf(s, use, short, admin.KindTask, (*admin.Admin).Tasks,
			[]string{"REF", "KEY", "CONSUMER", "SUBJECT", "STATE", "REASON", "ATTEMPTS", "AGE", "ERROR"},
			func(t admin.Task) []string {
				return []string{t.Ref, shownKey(t.Scope, t.Key), t.Consumer, t.Subject, t.State, t.Reason,
					strconv.Itoa(t.Attempts), shownAge(time.Now(), t.CreatedAt), errorOrWait(t)}
			})
	}
	cmd := tasks("list", "List unfinished tasks, or effects, messages or the audit")
	cmd.Args = cobra.NoArgs
	cmd.AddCommand(
		tasks("tasks [REF...]", "List unfinished tasks, oldest first"),
		listOf(s, "effects [REF...]", "List the effects that need a decision, oldest first", admin.KindEffect, (*admin.Admin).Effects,
			[]string{"REF", "KEY", "CONSUMER", "EFFECT", "LABEL", "STATE", "REASON", "AGE", "INPUT", "ERROR"},
			func(e admin.Effect) []string {
				if e.Undoes != "" {
					e.Name += " (undo)"
				}
				if e.Error == "" && e.ResemblesKey != "" {
					e.Error = "resembles key " + e.ResemblesKey
				}
				return []string{e.Ref, shownKey(e.Scope, e.Key), e.Consumer, e.Name, e.Label, e.State, e.Reason,
					shownAge(time.Now(), e.CreatedAt), text.Clip(string(e.Input), errorWidth), text.Clip(e.Error, errorWidth)}
			}),
		listOf(s, "messages [REF...]", "List unsent messages, or with --state sent the sent ones", admin.KindMessage, (*admin.Admin).Messages,
			[]string{"REF", "KEY", "SENDER", "SUBJECT", "STATE", "REASON", "AGE", "ERROR"},
			func(m admin.Message) []string {
				return []string{m.Ref, shownKey(m.Scope, m.Key), m.Consumer, m.Subject, m.State, m.Reason,
					shownAge(time.Now(), m.CreatedAt), text.Clip(m.Error, errorWidth)}
			}),
		listOf(s, "audit [REF...]", "List what operators did, newest first", "", (*admin.Admin).Audit,
			[]string{"TIME (UTC)", "ACTOR", "ACTION", "KEY", "CONSUMER", "DETAIL"},
			func(e admin.AuditEntry) []string {
				return []string{shownTime(e.At), e.Actor, string(e.Action), shownKey(e.Scope, e.Key), e.Consumer, e.Detail}
			}),
	)
	return cmd
}

func listOf[T any](s *servers, use, short string, kind admin.Kind,
	read func(*admin.Admin, context.Context, admin.Filter, admin.Page) (admin.List[T], error), headings []string, cells func(T) []string,
) *cobra.Command {
	var filter admin.Filter
	var page admin.Page
	var asJSON bool
	cmd := &cobra.Command{Use: use, Short: short, RunE: func(cmd *cobra.Command, refs []string) error {
		filter.Refs = refs
		return s.operate(cmd.Context(), nil, func(a *admin.Admin) error {
			list, err := read(a, cmd.Context(), filter, page)
			if err != nil {
				return err
			}
			if asJSON {
				return printJSON(cmd.OutOrStdout(), list)
			}
			table := newSheet()
			table.section(headings...)
			for _, item := range list.Items {
				table.row(cells(item)...)
			}
			if err = table.print(cmd.OutOrStdout()); list.Next != "" {
				_, _ = fmt.Fprintln(cmd.ErrOrStderr(), "There are more: add --after", list.Next)
			}
			return err
		})
	}}
	addFilterFlags(cmd, kind, &filter)
	addJSONFlag(cmd, &asJSON)
	cmd.Flags().IntVar(&page.Limit, "limit", 50, "the most rows, up to 1000")
	cmd.Flags().StringVar(&page.After, "after", "", "continue from this `place`, which the page before gave")
	return cmd
}

// errorOrWait is a task's error, or for a waiting one what it waits for.
func errorOrWait(t admin.Task) string {
	if t.Behind != nil && t.Error == "" {
		return "behind " + t.Behind.String()
	}
	if t.State != "waiting" || len(t.Waits) == 0 {
		return text.Clip(t.Error, errorWidth)
	}
	line := "waits for " + text.Clip(t.Waits[0].String(), 2*errorWidth)
	if len(t.Waits) > 1 {
		line += ", and more"
	}
	return line
}
