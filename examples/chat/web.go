package main

import (
	"context"
	"crypto/rand"
	_ "embed"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"time"

	"github.com/semel/semel"
	"github.com/semel/semel/examples/internal/app"
	"github.com/semel/semel/tasks/httptasks"
)

//go:embed index.html
var page []byte

const visitorCookie = "visitor"

// serve runs the page and its API until ctx ends.
func serve(ctx context.Context, servers *app.Servers, address string) error {
	api, err := httptasks.New(httptasks.Config{
		Pool: servers.Pool, JetStream: servers.JetStream,
		Scope: visitor, Subjects: []string{chatSubject}, MaxRequestBytes: 8 << 10,
	})
	if err != nil {
		return err
	}
	mux := http.NewServeMux()
	mux.HandleFunc("GET /{$}", servePage)
	mux.Handle("/api/", http.StripPrefix("/api", api))

	listener, err := net.Listen("tcp", address)
	if err != nil {
		return fmt.Errorf("%w; choose another address with -listen", err)
	}
	server := &http.Server{Handler: mux, ReadTimeout: 30 * time.Second}
	server.RegisterOnShutdown(api.Close)
	defer server.Close()
	failed := make(chan error, 1)
	go func() { failed <- server.Serve(listener) }()
	slog.Info("the chat is at http://" + listener.Addr().String())
	select {
	case err := <-failed:
		return err
	case <-ctx.Done():
	}
	grace, cancel := context.WithTimeout(context.WithoutCancel(ctx), 3*time.Second)
	defer cancel()
	_ = server.Shutdown(grace) // The page sends again whatever is cut off.
	return nil
}

// servePage gives each browser a secret, which stands in for your login.
func servePage(w http.ResponseWriter, r *http.Request) {
	if _, err := visitor(r); err != nil {
		http.SetCookie(w, &http.Cookie{Name: visitorCookie, Value: rand.Text(), HttpOnly: true, SameSite: http.SameSiteLaxMode})
	}
	w.Header().Set("Content-Type", "text/html; charset=utf-8")
	_, _ = w.Write(page) // A browser that has gone needs none.
}

// visitor is the caller's scope. It is a hash of the secret, since scopes show in logs.
func visitor(r *http.Request) (string, error) {
	cookie, err := r.Cookie(visitorCookie)
	if err != nil {
		return "", err
	}
	return semel.DeriveKey("visitor", cookie.Value), nil
}
