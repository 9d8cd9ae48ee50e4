package main

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"os"
	"os/user"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/spf13/cobra"

	"github.com/semel/semel/admin"
	"github.com/semel/semel/internal/kit/text"
)

type uiOptions struct {
	listen, token string
	hosts         []string
	readOnly      bool
}

func uiCommand(s *servers) *cobra.Command {
	var o uiOptions
	cmd := &cobra.Command{
		Use:   "ui",
		Short: "Serve the web console",
		Long: `Serve the web console, until interrupted.

A browser asks for a user name and a password: give your own name, for the audit,
and the token. Unless you set one, the token is random, and is printed. Any
address but loopback needs a token of your own, and so does --host.`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			o.token = cmp.Or(o.token, os.Getenv("SEMEL_UI_TOKEN"))
			listener, err := o.bind(cmd.Context())
			if err != nil {
				return err
			}
			defer listener.Close()
			pool, err := s.postgres(cmd.Context())
			if err != nil {
				return err
			}
			defer pool.Close()
			// The console is needed most when something is down.
			js, err := s.jetStream(nats.RetryOnFailedConnect(true), nats.IgnoreAuthErrorAbort())
			if err != nil {
				cmd.PrintErrf("semel: going on without backlogs and republishing: %s\n", text.Safe(err.Error()))
			} else {
				defer js.Conn().Close()
			}
			return o.serve(cmd.Context(), listener, admin.Config{Pool: pool, JetStream: js, Schema: s.schema}, cmd.OutOrStdout())
		},
	}
	flags := cmd.Flags()
	flags.StringVar(&o.listen, "listen", "127.0.0.1:7363", "address to listen on")
	flags.StringVar(&o.token, "token", "", "secret that visitors must give (default $SEMEL_UI_TOKEN, which other users cannot see, or a random one)")
	flags.StringSliceVar(&o.hosts, "host", nil, "host name that visitors reach the console by; may be repeated")
	flags.BoolVar(&o.readOnly, "read-only", false, "hide and refuse every action")
	return cmd
}

// serveConsole serves the console until ctx ends.
func serveConsole(ctx context.Context, pool *pgxpool.Pool, js jetstream.JetStream, schema, listen string, out io.Writer) error {
	o := uiOptions{listen: listen, token: os.Getenv("SEMEL_UI_TOKEN")}
	listener, err := o.bind(ctx)
	if err != nil {
		return err
	}
	defer listener.Close()
	return o.serve(ctx, listener, admin.Config{Pool: pool, JetStream: js, Schema: schema}, out)
}

// bind listens, unless a console that is meant for others would have a token that only its own user is shown.
func (o uiOptions) bind(ctx context.Context) (net.Listener, error) {
	address, err := net.ResolveTCPAddr("tcp", o.listen)
	switch {
	case err != nil:
		err = fmt.Errorf("read the address to listen on: %w", err)
	case o.token != "" && len(o.token) < shortestToken:
		err = fmt.Errorf("the token must have at least %d characters", shortestToken)
	case o.token == "" && !address.IP.IsLoopback():
		err = fmt.Errorf("%q is not loopback, so the console needs a token: set SEMEL_UI_TOKEN", o.listen)
	case o.token == "" && len(o.hosts) > 0:
		err = errors.New("--host opens the console to a proxy, so it needs a token: set SEMEL_UI_TOKEN")
	}
	if err != nil {
		return nil, &exitError{exitUsage, err}
	}
	return new(net.ListenConfig).Listen(ctx, "tcp", address.String())
}

func (o uiOptions) serve(ctx context.Context, listener net.Listener, config admin.Config, out io.Writer) error {
	a, err := admin.New(config)
	if err != nil {
		return err
	}
	handler, err := a.Console(admin.ConsoleConfig{Hosts: o.hosts, Authorize: func(r *http.Request) (admin.Access, error) {
		name, _, _ := r.BasicAuth()
		return admin.Access{Actor: cmp.Or(text.Clip(name, 64), "token"), ReadOnly: o.readOnly}, nil
	}})
	if err != nil {
		return &exitError{exitUsage, err}
	}
	token := cmp.Or(o.token, rand.Text())
	server := &http.Server{
		Handler: uiRequireToken(token, handler), ReadHeaderTimeout: 10 * time.Second,
		ReadTimeout: time.Minute, IdleTimeout: time.Minute, MaxHeaderBytes: 64 << 10,
	}
	defer server.Close()
	ended := make(chan error, 1)
	go func() { ended <- server.Serve(listener) }()
	_, _ = fmt.Fprint(out, o.welcome(listener.Addr(), token))
	select {
	case err := <-ended:
		return err
	case <-ctx.Done():
	}
	// An action under way gets a moment. One that is cut short keeps what it has committed.
	grace, cancel := context.WithTimeout(context.WithoutCancel(ctx), 3*time.Second)
	defer cancel()
	_ = server.Shutdown(grace)
	return nil
}

// welcome shows a token only if it is random. One that was set may last, and must stay out of logs.
func (o uiOptions) welcome(address net.Addr, token string) string {
	if o.token != "" {
		return fmt.Sprintf("The console is at http://%s/ (Ctrl-C stops it)\n", address)
	}
	name := "console"
	if me, err := user.Current(); err == nil {
		name = me.Username
	}
	link := url.URL{Scheme: "http", User: url.UserPassword(name, token), Host: address.String(), Path: "/"}
	return fmt.Sprintf("The console is at %s (Ctrl-C stops it)\nIf a browser asks, give your name and the password %s\n", &link, token)
}

// uiRequireToken takes the token as a password or as a bearer token, and never
// from a query, which would leave it in histories and logs.
func uiRequireToken(token string, next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, given, _ := r.BasicAuth()
		if !sameToken(cmp.Or(bearerToken(r), given), token) {
			w.Header().Set("WWW-Authenticate", `Basic realm="Semel console", charset="UTF-8"`)
			http.Error(w, "Give your name, and the console's token as the password.", http.StatusUnauthorized)
			return
		}
		next.ServeHTTP(w, r)
	})
}
