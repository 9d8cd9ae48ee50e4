package main

import (
	"fmt"
	"log/slog"
	"math"
	"net"
	"net/http"
	"time"

	"github.com/spf13/cobra"

	"github.com/semel/semel/internal/request"
	"github.com/semel/semel/internal/request/proxy"
	"github.com/semel/semel/internal/schema"
	"github.com/semel/semel/migrations"
)

func proxyCommand(s *servers) *cobra.Command {
	var cfg proxy.Config
	var upstream, listen, metrics string
	cmd := &cobra.Command{
		Use:   "proxy --upstream URL",
		Short: "Give idempotency keys to an HTTP service that cannot be changed",
		Long: `Forward each Idempotency-Key to the upstream once, and answer repeats with the
stored response. GET, HEAD, OPTIONS and TRACE pass through; all else needs a key.

If the upstream answers 5xx, or not at all, nobody knows what it did. The call
is then held in the effect ledger, and its key is answered with 502 until a
person resolves it as done or as absent.`,
		Example: "  semel proxy --upstream http://127.0.0.1:9000\n" +
			"  curl -i -H 'Idempotency-Key: order-1' -d '{\"cents\":100}' http://127.0.0.1:8081/charges",
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) (err error) {
			if cfg.Upstream, err = proxy.ParseUpstream(upstream); err != nil {
				return &exitError{exitUsage, err}
			}
			if cfg.Pool, err = s.postgres(cmd.Context()); err != nil {
				return err
			}
			defer cfg.Pool.Close()
			cfg.Schema, cfg.Logger = s.schema, slog.New(slog.NewTextHandler(cmd.ErrOrStderr(), nil))
			var stop func()
			if cfg.MeterProvider, stop, err = serveMetrics(metrics, http.NewServeMux(), cmd.ErrOrStderr()); err != nil {
				return err
			}
			defer stop()
			return runProxy(cmd, cfg, listen)
		},
	}
	flags := cmd.Flags()
	flags.StringVar(&upstream, "upstream", "", "URL of the one service to forward to")
	flags.StringVar(&listen, "listen", "127.0.0.1:8081", "address to listen on")
	flags.StringVar(&cfg.Name, "name", "", "name that the keys are stored under; set it if the upstream's address may change (default proxy:HOST)")
	flags.StringSliceVar(&cfg.ScopeHeaders, "scope-header", nil, "headers that say who a caller is; without it, a repeat whose headers differ is refused")
	flags.BoolVar(&cfg.TrustScope, "trust-scope", false, "believe every caller's Semel-Scope; only for callers that are your own")
	flags.IntSliceVar(&cfg.Refusals, "retry-status", nil, "statuses with which the upstream says it did nothing, besides 401,403,407,408,421,425,429")
	flags.DurationVar(&cfg.Timeout, "timeout", proxy.DefaultTimeout, "time for one call to the upstream, after which its outcome is unknown; also the longest wait for Postgres or a stalled peer")
	flags.DurationVar(&cfg.Wait, "wait", 0, "how long a repeat waits for a running request, before it gets 409")
	flags.DurationVar(&cfg.Lease, "lease", schema.DefaultLease, "how long a key stays busy after its proxy has died")
	flags.DurationVar(&cfg.Retention, "retention", schema.DefaultRetention, "how long a response is replayed; at least 24h")
	flags.IntVar(&cfg.MaxRequestBytes, "max-request-bytes", request.DefaultMaxSize, "largest request body")
	flags.IntVar(&cfg.MaxResponseBytes, "max-response-bytes", request.DefaultMaxSize, "largest response; at most 4194304")
	flags.IntVar(&cfg.MaxBytesInFlight, "max-bytes-in-flight", request.DefaultMaxInFlight, "memory for all requests together, beyond which they get 503; at least 67108864")
	flags.StringVar(&metrics, "metrics", "", "`address` on which to serve /metrics for Prometheus, such as 127.0.0.1:9464")
	_ = cmd.MarkFlagRequired("upstream") // It fails only for a flag that does not exist.
	cmd.MarkFlagsMutuallyExclusive("scope-header", "trust-scope")
	return cmd
}

func runProxy(cmd *cobra.Command, cfg proxy.Config, listen string) error {
	ctx := cmd.Context()
	p, err := proxy.New(cfg)
	if err != nil {
		return &exitError{exitUsage, err}
	}
	defer p.Close()
	defer limitMemory(cfg.MaxBytesInFlight)()
	if err := migrations.Up(ctx, cfg.Pool, cfg.Schema); err != nil {
		return err
	}
	listener, err := net.Listen("tcp", listen)
	if err != nil {
		return fmt.Errorf("%w; choose another address with --listen", err)
	}
	server := newHTTPServer(p, cfg.Logger)
	_, _ = fmt.Fprintf(cmd.OutOrStdout(), "Listening on http://%s, forwarding to %s as %s\n", listener.Addr(), cfg.Upstream, p.Name())
	// A call that is cut short would be held, so each gets its full time.
	grace := min(max(cfg.Timeout, proxy.DefaultTimeout), math.MaxInt64/2) + 10*time.Second
	return serveUntilStopped(ctx, server, p.Limit(server, listener.(*net.TCPListener)), grace, cfg.Logger)
}
