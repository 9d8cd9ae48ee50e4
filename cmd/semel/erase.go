package main

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"

	"github.com/spf13/cobra"

	"github.com/semel/semel/admin"
	"github.com/semel/semel/internal/kit/text"
)

type eraseRun struct {
	admin.EraseRequest
	yes, asJSON bool
}

func eraseCommand(s *servers) *cobra.Command {
	var r eraseRun
	cmd := &cobra.Command{
		Use:   "erase",
		Short: "Remove the data of a key, a root or a scope",
		Long: `Remove payloads, results, memos, inputs, outputs and error texts, for good.
What stops a duplicate from running again stays, and such a duplicate is told
that the result was erased. If any of the work is unfinished, it is named and
nothing is erased.`,
		Example: `  semel erase --root order-17 --scope acme --delete-messages --dry-run
  semel erase --scope acme --all --note 'request 2291'`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			r.Actor = cmp.Or(r.Actor, os.Getenv("SEMEL_ACTOR"), localActor())
			noBroker := func(err error) error {
				if r.DeleteMessages {
					return err
				}
				return nil // The report says what could not be checked without it.
			}
			return s.operate(cmd.Context(), noBroker, func(a *admin.Admin) error { return r.run(cmd, a) })
		},
	}
	flags := cmd.Flags()
	flags.StringVar(&r.Key, "key", "", "erase this key, in every consumer and at every hop")
	flags.StringVar(&r.Root, "root", "", "erase this key, and all that descend from it")
	flags.StringVar(&r.Scope, "scope", "", "the scope of the key or the root (default: the empty one)")
	flags.BoolVar(&r.WholeScope, "all", false, "erase every key of --scope")
	flags.BoolVar(&r.DeleteMessages, "delete-messages", false, "also delete from their streams the messages that the outbox remembers")
	flags.BoolVar(&r.DryRun, "dry-run", false, "show what would be erased, and change nothing")
	flags.BoolVarP(&r.yes, "yes", "y", false, "do not ask for confirmation")
	flags.StringVar(&r.Actor, "actor", "", "who acts, for the audit (default $SEMEL_ACTOR, or user@host)")
	flags.StringVar(&r.Note, "note", "", "why, for the audit, which keeps it for good")
	addJSONFlag(cmd, &r.asJSON)
	cmd.MarkFlagsOneRequired("key", "root", "all")
	cmd.MarkFlagsMutuallyExclusive("key", "root", "all")
	return cmd
}

func (r *eraseRun) run(cmd *cobra.Command, a *admin.Admin) error {
	if key := cmp.Or(r.Key, r.Root); key != "" {
		if err := checkScope(cmd, a, key); err != nil {
			return err
		}
	}
	request := r.EraseRequest
	if !r.yes && !r.DryRun {
		request.DryRun = true
		preview, err := a.Erase(cmd.Context(), request)
		if err != nil || !preview.Found {
			return r.report(cmd, preview, err)
		}
		if err := confirm(cmd, erasureSheet(preview, r.DeleteMessages)); err != nil {
			return err
		}
		r.Preview = preview
	}
	erasure, err := a.Erase(cmd.Context(), r.EraseRequest)
	return r.report(cmd, erasure, err)
}

func (r *eraseRun) report(cmd *cobra.Command, erasure *admin.Erasure, failure error) (err error) {
	switch {
	case erasure == nil:
		return failure
	case r.asJSON:
		err = printJSON(cmd.OutOrStdout(), erasure)
	case erasure.Found:
		err = erasureSheet(erasure, r.DeleteMessages).print(cmd.OutOrStdout())
	}
	switch {
	case err != nil:
		return err
	case failure != nil:
		return &exitError{exitAttention, failure}
	case !erasure.Found:
		return &exitError{exitNoMatch, errors.New("nothing matches; a key that has a scope needs --scope")}
	}
	return nil
}

func erasureSheet(e *admin.Erasure, deleteMessages bool) *sheet {
	s := newSheet()
	if len(e.Unfinished) > 0 {
		s.section("UNFINISHED KEY", "CONSUMER", "WHAT", "STATE")
		for _, t := range e.Unfinished {
			s.row(shownKey(t.Scope, t.Key), t.Consumer, t.What, t.State)
		}
		s.section("Nothing was erased.")
		return s
	}
	total := 0
	s.section("TABLE", "ROWS WITH DATA")
	for _, table := range slices.Sorted(maps.Keys(e.Rows)) {
		total += int(e.Rows[table])
		s.row(table, fmt.Sprint(e.Rows[table]))
	}
	addMessages(s, e, deleteMessages)
	s.section("Erasing cannot reach:")
	for _, place := range e.Unreached {
		s.row("- " + place)
	}
	verb := "Erased"
	if e.DryRun {
		verb = "Would erase"
	}
	s.section(fmt.Sprintf("%s the data in %s.", verb, text.Count(total, "row")))
	return s
}

func addMessages(s *sheet, e *admin.Erasure, deleteMessages bool) {
	if len(e.Messages) == 0 {
		return
	}
	s.section("STREAM", "SEQUENCE", "SUBJECT", "MESSAGE")
	for i, m := range e.Messages {
		if i == shownTargets {
			break
		}
		fate := "stays"
		switch {
		case m.Gone:
			fate = "gone"
		case e.DryRun && deleteMessages:
			fate = "would be deleted"
		}
		s.row(m.Stream, fmt.Sprint(m.Sequence), m.Subject, fate)
	}
	s.row(text.Count(len(e.Messages), "message") + " in all.")
	if !deleteMessages {
		s.row("Add --delete-messages to delete them too, now or later.")
	}
}
