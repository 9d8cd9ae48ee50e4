package main

import (
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/spf13/cobra"

	"github.com/semel/semel/internal/dev/demo"
)

const (
	demoWorkerName = "demo-worker"
	// exitInterrupted is what a shell reports after Ctrl-C.
	exitInterrupted = 130
)

func demoCommand() *cobra.Command {
	config := demo.Config{WorkerCommand: demoWorkerName}
	var ui bool
	var listen string
	cmd := &cobra.Command{
		Use:   "demo",
		Short: "Kill workers and drop replies, with and without Semel, and count the damage",
		Long: `Start throwaway servers, and give the same tasks to plain workers and to Semel's
while killing both. The exit status is 1 if Semel lost or doubled anything.
DATABASE_URL and NATS_URL are not used.`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) (err error) {
			for name, n := range map[string]int{"orders": config.Orders, "charges": config.Charges} {
				if n < 1 || n > demo.MaxTasks {
					return &exitError{exitUsage, fmt.Errorf("--%s is %d; use 1 to %d", name, n, demo.MaxTasks)}
				}
			}
			if config.Executable, err = os.Executable(); err != nil {
				return err
			}
			config.Out = cmd.OutOrStdout()
			config.Terminal = isTerminal(config.Out) && os.Getenv("TERM") != "dumb"
			config.Color = config.Terminal && os.Getenv("NO_COLOR") == ""
			if ui {
				config.Console = func(ctx context.Context, pool *pgxpool.Pool, js jetstream.JetStream, schema string) error {
					return serveConsole(ctx, pool, js, schema, listen, config.Out)
				}
			}
			if err = demo.Run(cmd.Context(), config); errors.Is(err, demo.ErrInterrupted) {
				return &exitError{exitInterrupted, err}
			}
			return err
		},
	}
	cmd.Flags().IntVar(&config.Orders, "orders", 2000, "how many orders the first act sends")
	cmd.Flags().IntVar(&config.Charges, "charges", 200, "how many charges the second act sends")
	cmd.Flags().BoolVar(&ui, "ui", false, "afterwards, serve the console on the demo's data until Ctrl-C")
	cmd.Flags().StringVar(&listen, "listen", "127.0.0.1:0", "with --ui, the console's `address`")
	return cmd
}

// demoWorkerCommand is what the demo starts, and kills, as its workers.
func demoWorkerCommand() *cobra.Command {
	return &cobra.Command{
		Use:    demoWorkerName,
		Hidden: true,
		Args:   cobra.NoArgs,
		RunE:   func(cmd *cobra.Command, _ []string) error { return demo.Work(cmd.Context(), cmd.InOrStdin()) },
	}
}
