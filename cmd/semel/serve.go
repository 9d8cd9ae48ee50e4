package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"go.opentelemetry.io/otel/metric"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/kit/redact"
	"github.com/semel/semel/internal/request"
	"github.com/semel/semel/internal/request/httpserve"
	"github.com/semel/semel/internal/telemetry"
	"github.com/semel/semel/migrations"
	"github.com/semel/semel/tasks/httptasks"
)

const (
	// readerMemory is what a reader is allowed for its connection and its goroutines.
	readerMemory = 64 << 10
	// serveGrace is how long the requests under way have at a shutdown. Readers leave at once.
	serveGrace = 5 * time.Second
)

type serveOptions struct {
	httptasks.Config
	listen, metrics, token, scope string
	trustScope                    bool
}

func serveCommand(s *servers) *cobra.Command {
	o := new(serveOptions)
	cmd := &cobra.Command{
		Use:   "serve --subjects SUBJECTS",
		Short: "Let programs submit, follow, signal and cancel tasks over HTTP",
		Long: `Serve tasks over HTTP, until interrupted. Every request needs the header
"Authorization: Bearer TOKEN", with the token that is in $SEMEL_TOKEN.

  POST /submit/SUBJECT            needs Idempotency-Key; takes Prefer: wait=SECONDS
  GET  /tasks/KEY                 the state
  GET  /tasks/KEY/events          states, progress and the result, as server-sent events
  POST /tasks/KEY/signals/NAME
  POST /tasks/KEY/messages/NAME   needs Idempotency-Key, as the message's id
  POST /tasks/KEY/cancel`,
		Example: "  SEMEL_TOKEN=$(openssl rand -hex 16) semel serve --subjects 'tasks.>'",
		Args:    cobra.NoArgs,
		RunE:    func(cmd *cobra.Command, _ []string) error { return o.run(cmd, s) },
	}
	flags := cmd.Flags()
	flags.StringSliceVar(&o.Subjects, "subjects", nil, "the subjects that callers may reach, with * and > as wildcards")
	flags.StringVar(&o.listen, "listen", "127.0.0.1:8083", "address to listen on")
	flags.StringVar(&o.scope, "scope", "", "the scope of every caller (default: the empty one)")
	flags.BoolVar(&o.trustScope, "trust-scope", false, "believe every caller's Semel-Scope; only for callers that are your own")
	flags.DurationVar(&o.MaxWait, "max-wait", httpserve.DefaultMaxWait, "the longest that Prefer: wait holds an answer back")
	flags.IntVar(&o.MaxReaders, "max-readers", httpserve.DefaultMaxReaders, "event streams and waits that may be open at once")
	flags.IntVar(&o.MaxRequestBytes, "max-request-bytes", request.DefaultMaxSize, "largest request body")
	flags.IntVar(&o.MaxBytesInFlight, "max-bytes-in-flight", request.DefaultMaxInFlight, "memory for all bodies together, beyond which requests get 503; at least 67108864")
	flags.StringVar(&o.metrics, "metrics", "", "`address` on which to serve /metrics, /healthz and /readyz with no token, such as 127.0.0.1:9464")
	_ = cmd.MarkFlagRequired("subjects") // It fails only for a flag that does not exist.
	cmd.MarkFlagsMutuallyExclusive("scope", "trust-scope")
	return cmd
}

// check returns the address to listen on.
func (o *serveOptions) check() (*net.TCPAddr, error) {
	address, err := net.ResolveTCPAddr("tcp", o.listen)
	switch {
	case err != nil:
		return nil, fmt.Errorf("read the address to listen on: %w", err)
	case o.token == "":
		return nil, errors.New("set SEMEL_TOKEN to the secret that callers must give")
	case len(o.token) < shortestToken && !address.IP.IsLoopback():
		return nil, fmt.Errorf("%q is not loopback, so SEMEL_TOKEN must have at least %d characters", o.listen, shortestToken)
	case o.MaxWait <= 0 || o.MaxReaders <= 0 || o.MaxRequestBytes <= 0 || o.MaxBytesInFlight <= 0:
		return nil, errors.New("each --max flag must be above zero")
	}
	return address, semel.Identity{Key: "-", Scope: o.scope}.Validate()
}

func (o *serveOptions) run(cmd *cobra.Command, s *servers) error {
	ctx := cmd.Context()
	o.token = strings.TrimSpace(os.Getenv("SEMEL_TOKEN")) // One that comes from a file ends in a newline.
	address, err := o.check()
	if err != nil {
		return &exitError{exitUsage, err}
	}
	if o.Pool, err = s.postgres(ctx); err != nil {
		return err
	}
	defer o.Pool.Close()
	if o.JetStream, err = s.jetStream(); err != nil {
		return err
	}
	defer o.JetStream.Conn().Close()
	o.Schema, o.Logger = s.schema, slog.New(slog.NewTextHandler(cmd.ErrOrStderr(), nil))
	o.Scope, o.ShowErrors = o.scopeOf, true
	health := http.NewServeMux()
	var stop func()
	if o.MeterProvider, stop, err = serveMetrics(o.metrics, health, cmd.ErrOrStderr()); err != nil {
		return err
	}
	defer stop()
	handler, err := httptasks.New(o.Config)
	if err != nil {
		return &exitError{exitUsage, err}
	}
	defer handler.Close()
	if err := migrations.Up(ctx, o.Pool, o.Schema); err != nil {
		return err
	}
	count, err := problemCounter(ctx, o.MeterProvider)
	if err != nil {
		return err
	}
	listener, err := net.ListenTCP("tcp", address)
	if err != nil {
		return fmt.Errorf("%w; choose another address with --listen", err)
	}
	addHealthRoutes(health, handler.Health)
	server := newHTTPServer(o.requireToken(handler, count), o.Logger)
	server.RegisterOnShutdown(handler.Close)
	readers := min(o.MaxReaders, 1<<24) * readerMemory
	defer collectSooner()()
	defer limitMemory(min(o.MaxBytesInFlight, 1<<50) + readers)()
	_, _ = fmt.Fprintf(cmd.OutOrStdout(), "Listening on http://%s for %s\n", listener.Addr(), strings.Join(o.Subjects, ", "))
	limited := httpserve.Limit(server, listener, o.MaxBytesInFlight/8*3+readers/2, count)
	awaitStreams := httpserve.LeanStreams(server, serveGrace)
	if err := serveUntilStopped(ctx, server, limited, serveGrace, o.Logger); err != nil {
		return err
	}
	awaitStreams()
	return nil
}

// problemCounter counts, beside the handler's own, the requests that are refused before they reach it.
func problemCounter(ctx context.Context, provider metric.MeterProvider) (func(*request.Problem), error) {
	t, err := telemetry.New("httptasks", nil, provider)
	return func(p *request.Problem) { t.CountProblem(ctx, string(p.Code)) }, err
}

func (o *serveOptions) scopeOf(r *http.Request) (string, error) {
	if !o.trustScope {
		return o.scope, nil
	}
	id, err := semel.FromHeader(http.Header{semel.HeaderKey: {"-"}, semel.HeaderScope: r.Header.Values(semel.HeaderScope)})
	return id.Scope, err
}

func (o *serveOptions) requireToken(next http.Handler, count func(*request.Problem)) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if sameToken(bearerToken(r), o.token) {
			next.ServeHTTP(w, r)
			return
		}
		problem := &request.Problem{Code: request.CodeUnauthorized, Detail: "Send the server's token in the header Authorization, after the word Bearer."}
		count(problem)
		w.Header().Set("WWW-Authenticate", `Bearer realm="semel"`)
		problem.Write(w)
	})
}

// addHealthRoutes leaves Postgres and NATS out of liveness, since a restart would not bring them back.
func addHealthRoutes(mux *http.ServeMux, health func(context.Context) error) {
	mux.HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) { _, _ = fmt.Fprintln(w, "ok") })
	mux.HandleFunc("GET /readyz", func(w http.ResponseWriter, r *http.Request) {
		if err := health(r.Context()); err != nil {
			http.Error(w, redact.Text(err.Error()), http.StatusServiceUnavailable)
			return
		}
		_, _ = fmt.Fprintln(w, "ok")
	})
}
