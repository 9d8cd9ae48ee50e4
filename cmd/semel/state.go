package main

import (
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/semel/semel/admin"
	"github.com/semel/semel/internal/kit/text"
	"github.com/semel/semel/internal/schema"
	"github.com/semel/semel/tasks"
)

func stateCommand(s *servers) *cobra.Command {
	var key keyFlags
	cmd := &cobra.Command{
		Use:   "state KEY",
		Short: "Say how a task stands, what it waits for, or what its result is",
		Long: `Say how the task with this key stands: unknown, queued, running, waiting,
retrying, held, dead, done or given_up. The exit status is 0 for each.`,
		Args: cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			return s.operate(cmd.Context(), nil, func(a *admin.Admin) error {
				if err := checkScope(cmd, a, args[0]); err != nil {
					return err
				}
				state, err := a.State(cmd.Context(), key.scope, args[0])
				if err != nil {
					return err
				}
				if key.asJSON {
					return printJSON(cmd.OutOrStdout(), printedState{state, state.Result})
				}
				return stateSheet(key.scope, args[0], state).print(cmd.OutOrStdout())
			})
		},
	}
	key.add(cmd)
	return cmd
}

// printedState has its result in the form of every other payload that a command prints.
type printedState struct {
	tasks.State
	Result admin.Data `json:"result,omitempty"`
}

func stateSheet(scope, key string, state tasks.State) *sheet {
	s := newSheet()
	if state.Phase == tasks.Waiting {
		state.Error = "" // Nothing has failed, and the waits are shown below.
	}
	for _, line := range [][2]string{
		{"Key", shownKey(scope, key)}, {"State", string(state.Phase)}, {"Consumer", state.Consumer},
		{"Yet to get it", strings.Join(state.Behind, ", ")}, {"Reason", state.Reason},
		{"Error", state.Error}, {"Cancelled", state.Cancelled}, {"Result", string(state.Result)},
	} {
		if line[1] != "" {
			s.row(line[0], text.Clip(line[1], detailWidth))
		}
	}
	if state.Paused {
		s.row("Paused", "by an operator; see `semel status`")
	}
	if state.Erased {
		s.row("Result", schema.Erased)
	}
	if state.Phase == tasks.Retrying {
		s.row("Due (UTC)", shownTime(state.Until))
	}
	for _, w := range state.Waits {
		s.row("Waits for", admin.Wait{Name: w.Name, Kind: w.Kind, Signals: w.Signals, Mailbox: w.Mailbox, OpenChildren: len(w.Children), Until: w.Until}.String())
		if len(w.Children) > 0 {
			s.row("  Children", shownKeys(w.Children))
		}
	}
	for _, m := range state.Unread {
		s.row("Unread", text.Clip(fmt.Sprintf("%s %s: %s", m.Mailbox, m.ID, m.Payload), detailWidth))
	}
	if state.Unfinished && (state.Phase == tasks.Done || state.Phase == tasks.GivenUp) {
		s.section(fmt.Sprintf("Work that it led to is unfinished: see `semel list --root %s`.", key))
	}
	return s
}

func shownKeys(keys []string) string {
	const most = 3
	if len(keys) <= most {
		return strings.Join(keys, ", ")
	}
	return fmt.Sprintf("%s and %d more", strings.Join(keys[:most], ", "), len(keys)-most)
}
