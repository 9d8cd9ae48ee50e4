package main

import (
	"log/slog"

	"github.com/spf13/cobra"

	"github.com/semel/semel/outbox"
)

func relayCommand(s *servers) *cobra.Command {
	var config outbox.RelayConfig
	cmd := &cobra.Command{
		Use:   "relay",
		Short: "Publish the outbox's messages until stopped",
		Long: `Publish the outbox's messages until stopped. Workers relay their own, so this
is for programs that only enqueue. Any number of relays may run at once.`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) (err error) {
			if config.Pool, err = s.postgres(cmd.Context()); err != nil {
				return err
			}
			defer config.Pool.Close()
			if config.JetStream, err = s.jetStream(); err != nil {
				return err
			}
			defer config.JetStream.Conn().Close()
			config.Schema, config.Logger = s.schema, slog.New(slog.NewTextHandler(cmd.ErrOrStderr(), nil))
			relay, err := outbox.NewRelay(config)
			if err != nil {
				return err
			}
			config.Logger.Info("starting the relay", "schema", s.schema)
			return relay.Run(cmd.Context())
		},
	}
	cmd.Flags().DurationVar(&config.Lease, "lease", 0, "how soon a dead relay's messages are taken over (default 30s)")
	cmd.Flags().DurationVar(&config.Poll, "poll", 0, "how often to look for the messages of slow transactions (default 1s, or half the lease if less)")
	cmd.Flags().DurationVar(&config.KeepSent, "keep-sent", 0, "how long sent messages are kept (default 24h)")
	return cmd
}
