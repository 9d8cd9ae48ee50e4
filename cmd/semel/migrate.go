package main

import (
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/spf13/cobra"

	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
	"github.com/semel/semel/migrations"
)

func migrateCommand(s *servers) *cobra.Command {
	var format string
	var from int
	cmd := &cobra.Command{
		Use:   "migrate",
		Short: "Create or upgrade Semel's tables, or print the SQL",
		Long: `Create or upgrade Semel's tables. To upgrade, stop every program that uses them,
migrate, and start the new builds. It changes nothing while a worker or a relay
is running, or if the schema is newer than this program.`,
		Example: `  semel migrate
  semel migrate --print sql | psql --single-transaction -v ON_ERROR_STOP=1 "$DATABASE_URL"
  semel migrate --print goose > migrations/00042_semel.sql`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			switch {
			case cmd.Flags().Changed("print"):
				return printMigration(cmd.OutOrStdout(), format, s.schema, from)
			case cmd.Flags().Changed("from"):
				return &exitError{exitUsage, errors.New("--from needs --print: otherwise the version is read from the database")}
			}
			return applyMigrations(cmd.Context(), s, cmd.OutOrStdout())
		},
	}
	cmd.Flags().StringVar(&format, "print", "", "connect to nothing, and print the SQL in this `format`: sql or goose")
	cmd.Flags().IntVar(&from, "from", 0, "with --print, the `version` that the schema has now")
	return cmd
}

func printMigration(out io.Writer, format, schema string, from int) error {
	if format != "sql" && format != "goose" {
		return &exitError{exitUsage, fmt.Errorf("--print is %q; use sql or goose", format)}
	}
	script, err := migrations.Script(schema, from)
	switch {
	case err != nil:
		return &exitError{exitUsage, err}
	case script == "":
		return fmt.Errorf("this release has no migration after version %d", from)
	case format == "goose":
		// As one statement, since goose would split at a semicolon inside a function.
		script = "-- +goose Up\n-- +goose StatementBegin\n" + script + "-- +goose StatementEnd\n"
	}
	_, err = io.WriteString(out, script)
	return err
}

// objectInUse is the SQLSTATE with which a migration names the copies that are still running.
const objectInUse = "55006"

func applyMigrations(ctx context.Context, s *servers, out io.Writer) error {
	pool, err := s.postgres(ctx)
	if err != nil {
		return err
	}
	defer pool.Close()
	tables, err := pg.New(pool, s.schema)
	if err != nil {
		return err
	}
	before, err := schema.Version(ctx, tables)
	if err != nil {
		return err
	}
	err = migrations.Up(ctx, pool, s.schema)
	if refusal, ok := errors.AsType[*pgconn.PgError](err); ok && refusal.Code == objectInUse {
		return fmt.Errorf("schema %s stays at version %d, since %s", tables.Schema(), before, refusal.Message)
	}
	if err != nil {
		return err
	}
	after, err := schema.Version(ctx, tables)
	if err != nil {
		return err
	}
	if after == before {
		_, err = fmt.Fprintf(out, "Schema %s is up to date, at version %d.\n", tables.Schema(), after)
	} else {
		_, err = fmt.Fprintf(out, "Migrated schema %s from version %d to %d.\n", tables.Schema(), before, after)
	}
	return err
}
