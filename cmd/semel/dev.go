package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"path/filepath"

	"github.com/nats-io/nats.go/jetstream"
	"github.com/spf13/cobra"

	"github.com/semel/semel/internal/dev/devservers"
	"github.com/semel/semel/migrations"
)

func devCommand(s *servers) *cobra.Command {
	options := devservers.Options{Postgres: devservers.PostgresOptions{Own: true}}
	var dir string
	cmd := &cobra.Command{
		Use:   "dev",
		Short: "Run Postgres and NATS on loopback for development",
		Long: `Run Postgres and NATS on loopback until Ctrl-C, with Semel's tables and the
streams TASKS (tasks.>) and EVENTS (events.>). Both servers ask for a random
secret, which is in the URLs that this prints. Your own semel commands and the
examples find those URLs by themselves.`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			for _, port := range []int{options.Postgres.Port, options.NATS.Port} {
				if port < 0 || port > 65535 {
					return &exitError{exitUsage, fmt.Errorf("%d is not a port: use 1 to 65535, or 0 for a free one", port)}
				}
			}
			if dir != "" {
				options.Postgres.Dir, options.NATS.Dir = filepath.Join(dir, "postgres"), filepath.Join(dir, "nats")
			}
			secret, err := devSecret(dir)
			if err != nil {
				return err
			}
			options.Postgres.Password, options.NATS.Token = secret, secret
			return runDev(cmd.Context(), options, s.schema, cmd.OutOrStdout(), cmd.ErrOrStderr())
		},
	}
	cmd.Flags().IntVar(&options.Postgres.Port, "postgres-port", devservers.DevPostgresPort, "port of Postgres; 0 picks a free one")
	cmd.Flags().IntVar(&options.NATS.Port, "nats-port", devservers.DevNATSPort, "port of NATS; 0 picks a free one")
	cmd.Flags().StringVar(&dir, "dir", "", "keep the data in this directory (default: remove it at the end)")
	return cmd
}

// runDev writes only shell assignments to stdout, so that they can be sourced.
func runDev(ctx context.Context, options devservers.Options, schema string, stdout, stderr io.Writer) (err error) {
	options.Postgres.Progress = func(message string) { _, _ = fmt.Fprintln(stderr, message) }
	running, err := devservers.Start(ctx, options)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, running.Close()) }()
	s := servers{databaseURL: running.Postgres.URL(), natsURL: running.NATS.URL(), schema: schema}
	if err := prepareDev(ctx, &s); err != nil {
		return err
	}
	// A second one, on other ports, does not take the user's commands away from the first.
	if options.NATS.Port != devservers.DevNATSPort && anotherDevAnswers(ctx) {
		_, _ = fmt.Fprintln(stderr, "Another `semel dev` is running, and your commands go to that one unless you export these URLs.")
	} else {
		withdraw, err := publishDevURLs(map[string]string{"DATABASE_URL": s.databaseURL, "NATS_URL": s.natsURL})
		defer withdraw()
		if err != nil {
			_, _ = fmt.Fprintf(stderr, "Export these URLs, since they could not be left for your other commands: %v\n", err)
		}
	}
	if _, err := fmt.Fprintf(stdout, "export DATABASE_URL='%s'\nexport NATS_URL='%s'\n", s.databaseURL, s.natsURL); err != nil {
		return err
	}
	fate := "and removes their data"
	if options.NATS.Dir != "" {
		fate = "and keeps their data"
	}
	_, _ = fmt.Fprintf(stderr, "Postgres and NATS are ready. Ctrl-C stops them %s.\n", fate)
	<-ctx.Done()
	return nil
}

func prepareDev(ctx context.Context, s *servers) error {
	pool, err := s.postgres(ctx)
	if err != nil {
		return err
	}
	defer pool.Close()
	if err := migrations.Up(ctx, pool, s.schema); err != nil {
		return err
	}
	js, err := s.jetStream()
	if err != nil {
		return err
	}
	defer js.Conn().Close()
	for name, subject := range map[string]string{"TASKS": "tasks.>", "EVENTS": "events.>"} {
		// Kept data may have other streams for these subjects.
		_, err := js.StreamNameBySubject(ctx, subject)
		if errors.Is(err, jetstream.ErrStreamNotFound) {
			_, err = js.CreateStream(ctx, jetstream.StreamConfig{Name: name, Subjects: []string{subject}})
		}
		if err != nil && !errors.Is(err, jetstream.ErrStreamNameAlreadyInUse) {
			return fmt.Errorf("create stream %s: %w", name, err)
		}
	}
	return nil
}
