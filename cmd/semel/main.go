// Command semel runs Semel's demo and development servers, and operates its
// tables and streams. Run `semel help` for the commands.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/semel/semel/internal/kit/redact"
	"github.com/semel/semel/internal/kit/text"
)

func main() {
	// The first signal asks the command to finish. The second ends the process.
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop)
	os.Exit(run(ctx, os.Args[1:], os.Stdin, os.Stdout, os.Stderr))
}

// exitError is an error with an exit status other than 1. With no err, nothing
// is printed.
type exitError struct {
	status int
	err    error
}

func (e *exitError) Error() string { return fmt.Sprint(e.err) }
func (e *exitError) Unwrap() error { return e.err }

// exitUsage is the status for a command line that makes no sense.
const exitUsage = 2

// run is the whole program, and returns its exit status.
func run(ctx context.Context, args []string, stdin io.Reader, stdout, stderr io.Writer) int {
	root := &cobra.Command{
		Use:           "semel",
		Short:         "Semel makes queue-driven workers safe to retry",
		SilenceUsage:  true,
		SilenceErrors: true,
	}
	s := new(servers)
	s.addFlags(root)
	root.AddCommand(developerCommands(s)...)
	root.AddCommand(operatorCommands(s)...)
	root.AddCommand(serveCommand(s), proxyCommand(s), mcpCommand(s), uiCommand(s))
	allowDays(root)
	root.SetArgs(args)
	root.SetIn(stdin)
	root.SetOut(stdout)
	root.SetErr(stderr)

	// Cobra has checked the flags and arguments by the time it calls this.
	understood := false
	root.PersistentPreRunE = func(cmd *cobra.Command, _ []string) error {
		err := errors.Join(cmd.ValidateRequiredFlags(), cmd.ValidateFlagGroups())
		understood = err == nil
		return err
	}
	err := root.ExecuteContext(ctx)
	if err == nil {
		return 0
	}
	status := 1
	if exit, ok := errors.AsType[*exitError](err); ok {
		status, err = exit.status, exit.err
	} else if !understood {
		status = exitUsage
	}
	if err != nil {
		prefix := "semel: "
		for line := range strings.SplitSeq(strings.TrimPrefix(redact.Text(err.Error()), prefix), "\n") {
			_, _ = fmt.Fprintln(stderr, prefix+text.Safe(strings.ReplaceAll(line, "\t", "  ")))
			prefix = "  "
		}
	}
	return status
}
