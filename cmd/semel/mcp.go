package main

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"os"
	"os/signal"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/spf13/cobra"

	"github.com/semel/semel/internal/request/gateway"
)

const (
	minGatewayLease = 100 * time.Millisecond
	// gatewayDatabase leaves DATABASE_URL to a server that has a database of its own.
	gatewayDatabase = "SEMEL_DATABASE_URL"
)

func mcpCommand(s *servers) *cobra.Command {
	var cfg gateway.Config
	var file, upstream, listen, metrics string
	cmd := &cobra.Command{
		Use:   "mcp [--config FILE] (-- COMMAND [ARG...] | --upstream URL)",
		Short: "Make the tools of an MCP server safe to retry",
		Long: `Stand between any MCP client and a server that cannot be changed. With a command,
both sides speak stdio. With --upstream, both speak streamable HTTP.

A call that is sent again while it runs, or after its answer was lost, gets the
first call's answer. One whose outcome is unknown is held until a lookup tool or
'semel resolve' settles it. All else passes through.

Postgres is found by --database-url, $SEMEL_DATABASE_URL or $DATABASE_URL. The
variable that is used is not passed on to the server.`,
		Example: "  semel mcp -- npx -y @modelcontextprotocol/server-memory\n" +
			"  semel mcp --upstream http://127.0.0.1:9000/mcp --listen 127.0.0.1:8082",
		Args: func(cmd *cobra.Command, command []string) error {
			switch {
			case (len(command) == 0) == (upstream == ""):
				return errors.New("give either a server's command after --, or --upstream URL")
			case len(command) > 0 && cmd.Flags().Changed("listen"):
				return errors.New("--listen needs --upstream; with a command, both sides speak stdio")
			case cfg.Lease < minGatewayLease:
				return fmt.Errorf("--lease is %s, and the least is %s", cfg.Lease, minGatewayLease)
			}
			return nil
		},
		RunE: func(cmd *cobra.Command, command []string) (err error) {
			s.databaseURL = cmp.Or(s.databaseURL, os.Getenv(gatewayDatabase))
			if file != "" {
				if cfg.Rules, err = gateway.ReadRules(file); err != nil {
					return &exitError{exitUsage, err}
				}
			}
			// The pool connects when it is used, so that the gateway starts while Postgres is away.
			cfg.Pool, err = pgxpool.New(cmd.Context(), cmp.Or(s.databaseURL, os.Getenv("DATABASE_URL"), localPostgres()))
			if err != nil {
				return fmt.Errorf("read the Postgres URL: %w", err)
			}
			defer cfg.Pool.Close()
			cfg.Schema, cfg.Logger = s.schema, slog.New(slog.NewTextHandler(cmd.ErrOrStderr(), nil))
			var stop func()
			if cfg.MeterProvider, stop, err = serveMetrics(metrics, http.NewServeMux(), cmd.ErrOrStderr()); err != nil {
				return err
			}
			defer stop()

			// A client that has gone must not take a running call with it.
			brokenPipes := make(chan os.Signal, 1)
			signal.Notify(brokenPipes, syscall.SIGPIPE)
			defer signal.Stop(brokenPipes)
			defer limitMemory(gateway.MaxInFlight)()
			if upstream != "" {
				return serveMCP(cmd, cfg, upstream, listen)
			}
			server := gateway.Command{Args: command, Environ: serversEnviron(s.databaseURL != "", cfg)}
			return gateway.ServeStdio(cmd.Context(), cfg, server, gateway.Streams{In: cmd.InOrStdin(), Out: cmd.OutOrStdout(), Err: cmd.ErrOrStderr()})
		},
	}
	flags := cmd.Flags()
	flags.SetInterspersed(false) // What follows the server's command is the server's.
	flags.StringVar(&file, "config", "", "YAML or JSON `file` with the tools' policies")
	flags.StringVar(&cfg.Name, "name", "", "`name` under which calls are recorded (default: made from the URL, or the command and its directory)")
	flags.StringVar(&upstream, "upstream", "", "`URL` of the one server to forward to")
	flags.StringVar(&listen, "listen", "127.0.0.1:8082", "with --upstream, the `address` to listen on")
	flags.StringVar(&metrics, "metrics", "", "`address` on which to serve /metrics for Prometheus, such as 127.0.0.1:9464")
	flags.DurationVar(&cfg.Lease, "lease", gateway.DefaultLease, "how long a call counts as running after its gateway has died")
	return cmd
}

// serversEnviron is this process's environment, without the way into Semel's database.
func serversEnviron(urlGiven bool, cfg gateway.Config) []string {
	withheld := []string{gatewayDatabase}
	if !urlGiven && os.Getenv("DATABASE_URL") != "" {
		withheld = append(withheld, "DATABASE_URL")
		cfg.Logger.Info("semel: DATABASE_URL is kept from the server; if it needs one, give the gateway's in " + gatewayDatabase)
	}
	if os.Getenv("PGPASSWORD") == cfg.Pool.Config().ConnConfig.Password {
		withheld = append(withheld, "PGPASSWORD")
	}
	return slices.DeleteFunc(os.Environ(), func(variable string) bool {
		name, _, _ := strings.Cut(variable, "=")
		return slices.Contains(withheld, name)
	})
}

func serveMCP(cmd *cobra.Command, cfg gateway.Config, upstream, listen string) error {
	target, err := gateway.ParseUpstream(upstream)
	if err != nil {
		return &exitError{exitUsage, err}
	}
	listener, err := net.Listen("tcp", listen)
	if err != nil {
		return fmt.Errorf("%w; choose another address with --listen", err)
	}
	defer listener.Close()
	_, _ = fmt.Fprintf(cmd.ErrOrStderr(), "Listening on http://%s, forwarding to %s\n", listener.Addr(), target.Host)
	return gateway.ServeHTTP(cmd.Context(), cfg, target, listener)
}
