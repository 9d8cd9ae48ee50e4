package main

import (
	"errors"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/semel/semel/admin"
	"github.com/semel/semel/internal/kit/text"
)

// addFilterFlags adds the flags that apply to a kind, or to the audit if that is empty.
func addFilterFlags(cmd *cobra.Command, kind admin.Kind, f *admin.Filter) {
	flags := cmd.Flags()
	// An unset shell variable must not widen a filter to everything.
	add := func(name, usage string, into *string) {
		flags.Func(name, usage, func(value string) error {
			switch {
			case value == "":
				return errors.New("it is empty")
			case *into != "":
				return errors.New("it is given twice")
			}
			*into = value
			return nil
		})
	}
	add("consumer", "only those of this `consumer`", &f.Consumer)
	add("key", "only those with this `key`", &f.Key)
	flags.Func("scope", "only those in this `scope`, which may be empty (default: all scopes)", func(value string) error {
		f.Scope = &value
		return nil
	})
	flags.Func("since", "only those from this `time` on: an age such as 2h or 7d, or RFC 3339", timeFlag(&f.Since))
	flags.Func("before", "only those unchanged after this `time`", timeFlag(&f.Before))
	cmd.ValidArgsFunction = cobra.NoFileCompletions
	if kind == "" {
		return
	}
	add("root", "only those in the tree under this root `key`", &f.Root)
	add("state", "only those in this `state`", &f.State)
	add("reason", "only those that wait for this `reason`", &f.Reason)
	add("error", "only those whose error contains this `text`", &f.Error)
	_ = cmd.RegisterFlagCompletionFunc("reason", cobra.FixedCompletions(admin.Reasons(), cobra.ShellCompDirectiveNoFileComp))
	if kind == admin.KindEffect {
		add("name", "only effects of this `name`", &f.Name)
	} else {
		add("subject", "only those on this `subject`, which may have wildcards", &f.Subject)
	}
	if kind == admin.KindMessage {
		add("stream", "only messages sent to this `stream`", &f.Stream)
	}
}

func timeFlag(into *time.Time) func(string) error {
	return func(value string) (err error) {
		if age, err := text.ParseDuration(value); err == nil && age >= 0 {
			*into = time.Now().Add(-age)
			return nil
		}
		if *into, err = time.Parse(time.RFC3339, value); err != nil {
			return errors.New("give an age such as 90m or 7d, or a time such as 2026-01-31T08:00:00Z")
		}
		return nil
	}
}

// allowDays has every flag that is a length of time take days and weeks too.
func allowDays(cmd *cobra.Command) {
	cmd.Flags().VisitAll(func(f *pflag.Flag) {
		if f.Value.Type() == "duration" {
			f.Value = durationWithDays{f.Value}
			if f.DefValue == "0s" { // The help leaves out a default of "0", but of "0s" only for pflag's own type.
				f.DefValue = "0"
			}
		}
	})
	for _, sub := range cmd.Commands() {
		allowDays(sub)
	}
}

type durationWithDays struct{ pflag.Value }

func (d durationWithDays) Set(typed string) error {
	length, err := text.ParseDuration(typed)
	if err != nil {
		return err
	}
	return d.Value.Set(length.String())
}
