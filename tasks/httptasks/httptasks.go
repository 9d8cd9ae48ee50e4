// Package httptasks serves tasks over HTTP, to browsers and to programs in any language.
//
//	POST /submit/SUBJECT
//	GET  /tasks/KEY
//	GET  /tasks/KEY/events
//	POST /tasks/KEY/signals/NAME
//	POST /tasks/KEY/messages/NAME
//	POST /tasks/KEY/cancel
//
// Mount the [Handler] inside your authentication, and below a prefix with [http.StripPrefix].
// docs/serve.md and docs/openapi.yaml describe the routes.
package httptasks

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"slices"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/nats-io/nats.go/jetstream"
	"go.opentelemetry.io/otel/metric"
	"golang.org/x/sync/semaphore"

	"github.com/semel/semel/internal/message/subject"
	"github.com/semel/semel/internal/request"
	"github.com/semel/semel/internal/request/httpserve"
	"github.com/semel/semel/internal/request/httpwait"
	"github.com/semel/semel/internal/schema"
	"github.com/semel/semel/internal/task"
	"github.com/semel/semel/tasks"
)

const (
	// patience bounds each wait for Postgres or NATS.
	patience = 10 * time.Second
	// bodyTime is how long a request's body may take, on a server with no ReadTimeout.
	bodyTime = time.Minute
)

// Config configures a [Handler]. Pool, JetStream, Scope and Subjects are required.
type Config struct {
	// Pool is the database of the tasks' workers.
	Pool *pgxpool.Pool
	// Schema holds their tables. The default is "semel".
	Schema string
	// JetStream takes the tasks that are submitted.
	JetStream jetstream.JetStream

	// Scope returns the tenant or user that a request is from, as your authentication has
	// found it. Callers who share a scope can read, signal and cancel each other's tasks. An
	// error is answered with 403.
	Scope func(*http.Request) (string, error)
	// Subjects are those that callers may submit to, with * and > as wildcards. A key that
	// Postgres knows only on other subjects cannot be read, signalled or cancelled.
	Subjects []string
	// Origins names the other sites whose pages may POST, such as "https://app.example.com".
	// By default a browser's POST from another origin is refused. No CORS headers are sent.
	Origins []string
	// ShowErrors lets callers see the text of a task's error. By default they see only its
	// state and reason, since errors tend to describe your insides.
	ShowErrors bool

	// MaxWait is the longest that "Prefer: wait" holds an answer back. The default is a minute.
	MaxWait time.Duration
	// MaxReaders bounds the event streams and the waits that are open. Beyond it a stream
	// is refused with 503, and a submit does not wait. The default is 10,000.
	MaxReaders int
	// MaxRequestBytes bounds a body, compressed or not. A larger one is answered with 413.
	// The default is 1 MiB.
	MaxRequestBytes int
	// MaxBytesInFlight bounds the memory of all requests and answers together. Beyond it they
	// get 503, the largest first. The default is 256 MiB, and the least is 64 MiB.
	MaxBytesInFlight int

	// Logger is told what the caller is not. The default is [slog.Default].
	Logger *slog.Logger
	// MeterProvider defaults to the global one.
	MeterProvider metric.MeterProvider
}

// Handler is an [http.Handler]. Any number of them can serve the same tasks.
type Handler struct {
	cfg     Config
	server  *request.Server
	client  *tasks.Client
	origins *http.CrossOriginProtection
	readers *semaphore.Weighted

	// heartbeat and writePatience are shortened by tests.
	heartbeat, writePatience time.Duration

	open       context.Context
	endReaders context.CancelFunc
}

// New checks cfg and fills in its defaults. It does not touch the servers.
func New(cfg Config) (*Handler, error) {
	cfg.Subjects = slices.Clone(cfg.Subjects)
	cfg.MaxWait = cmp.Or(cfg.MaxWait, httpserve.DefaultMaxWait)
	cfg.MaxReaders = cmp.Or(cfg.MaxReaders, httpserve.DefaultMaxReaders)
	if err := cfg.check(); err != nil {
		return nil, fmt.Errorf("semel: %w", err)
	}
	h := &Handler{
		cfg: cfg, origins: http.NewCrossOriginProtection(), readers: semaphore.NewWeighted(int64(cfg.MaxReaders)),
		heartbeat: heartbeat, writePatience: httpwait.Patience,
	}
	for _, origin := range cfg.Origins {
		if err := h.origins.AddTrustedOrigin(origin); err != nil {
			return nil, fmt.Errorf("semel: Config.Origins: %w", err)
		}
	}
	var err error
	h.server, err = request.NewServer(request.Config{
		Timeout: bodyTime, MaxRequest: cfg.MaxRequestBytes, MaxInFlight: cfg.MaxBytesInFlight,
		Engine: task.Config{Pool: cfg.Pool, Name: "httptasks", Schema: cfg.Schema, Logger: cfg.Logger, MeterProvider: cfg.MeterProvider},
	})
	if err != nil {
		return nil, err
	}
	h.client, err = tasks.New(tasks.Config{Pool: cfg.Pool, Schema: cfg.Schema})
	if err != nil {
		return nil, err
	}
	h.open, h.endReaders = context.WithCancel(context.Background())
	return h, nil
}

func (cfg *Config) check() error {
	switch {
	case cfg.Scope == nil:
		return errors.New("Config.Scope is required, so that one caller never reaches another's tasks; with a single tenant, let it return an empty string")
	case len(cfg.Subjects) == 0:
		return errors.New(`Config.Subjects is required: name the subjects that callers may reach, such as "tasks.chat.>"`)
	case cfg.JetStream == nil:
		return errors.New("Config.JetStream is required")
	case cfg.MaxWait < 0 || cfg.MaxReaders < 0:
		return errors.New("Config.MaxWait or Config.MaxReaders is negative")
	}
	for _, pattern := range cfg.Subjects {
		if err := subject.CheckPattern(pattern); err != nil {
			return fmt.Errorf("Config.Subjects: %w", err)
		}
	}
	return nil
}

// Close ends the event streams and the waits, now and from now on. Their readers can go on at
// another server. Give it to [http.Server.RegisterOnShutdown], since Shutdown would wait for them.
func (h *Handler) Close() { h.endReaders() }

// Health says what keeps the handler from serving, if anything. It asks Postgres.
func (h *Handler) Health(ctx context.Context) error {
	switch {
	case h.open.Err() != nil:
		return errors.New("semel: the handler is closed")
	case !h.cfg.JetStream.Conn().IsConnected():
		return errors.New("semel: NATS is not connected")
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	if err := schema.Check(ctx, h.server.DB()); err != nil {
		return fmt.Errorf("semel: Postgres: %w", err)
	}
	return nil
}
