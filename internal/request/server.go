package request

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/journal"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
	"github.com/semel/semel/internal/task"
)

const (
	// MinRetention is how long a response is replayed, at the least.
	MinRetention = 24 * time.Hour
	// DefaultTimeout bounds a handler, which its caller's hanging up does not.
	DefaultTimeout = 5 * time.Minute
	// claimWait bounds the wait for Postgres before a handler begins, besides Config.Wait.
	claimWait = 30 * time.Second
	// DefaultMaxSize is the default limit on a request and on a response.
	DefaultMaxSize = 1 << 20
	// MaxResponse keeps a response inside schema.MaxValue, in base64 too.
	MaxResponse = 4 << 20
)

// Config is what both servers let users set; they document the fields.
type Config struct {
	Engine        task.Config
	Wait, Timeout time.Duration

	MaxRequest, MaxResponse, MaxInFlight int
}

// Server answers each key's requests from one run of a handler.
type Server struct {
	Config
	engine *task.Engine
	memory memory
}

// NewServer fills in the defaults and checks the settings.
func NewServer(cfg Config) (*Server, error) {
	cfg.Timeout = cmp.Or(cfg.Timeout, DefaultTimeout)
	cfg.MaxResponse = cmp.Or(cfg.MaxResponse, DefaultMaxSize)
	cfg.MaxRequest = cmp.Or(cfg.MaxRequest, DefaultMaxSize)
	cfg.MaxInFlight = cmp.Or(cfg.MaxInFlight, DefaultMaxInFlight)
	switch retention := cfg.Engine.Retention; {
	case retention != 0 && retention < MinRetention:
		return nil, fmt.Errorf("semel: Config.Retention is %s, and the least is %s", retention, MinRetention)
	case cfg.Wait < 0:
		return nil, errors.New("semel: Config.Wait is negative")
	case cfg.Timeout < 0:
		return nil, errors.New("semel: Config.Timeout is negative")
	case cfg.MaxRequest < 0:
		return nil, errors.New("semel: Config.MaxRequestBytes is negative")
	case cfg.MaxInFlight < MinInFlight:
		return nil, fmt.Errorf("semel: Config.MaxBytesInFlight is %d, and the least is %d", cfg.MaxInFlight, MinInFlight)
	case cfg.MaxResponse < 0 || cfg.MaxResponse > MaxResponse:
		return nil, fmt.Errorf("semel: Config.MaxResponseBytes is %d; it must be 1 to %d", cfg.MaxResponse, MaxResponse)
	}
	e, err := task.New(cfg.Engine)
	if err != nil {
		return nil, err
	}
	cfg.Engine = e.Config
	return &Server{Config: cfg, engine: e, memory: newMemory(cfg.MaxInFlight, cfg.MaxRequest)}, nil
}

// DB is the database of the server's keys.
func (s *Server) DB() *pg.DB { return s.engine.DB }

// Count notes in the metrics that a request was answered with a problem.
func (s *Server) Count(ctx context.Context, p *Problem) {
	s.engine.Telemetry.CountProblem(ctx, string(p.Code))
}

// Request is one arrival of a key.
type Request struct {
	// Route names the handler in telemetry.
	Route       string
	Identity    semel.Identity
	Fingerprint []byte
	// Sent is set for a request over HTTP.
	Sent *task.Sent
	// Header is read for the trace.
	Header map[string][]string
}

// Verdict is what a handler's response means for its key.
type Verdict int

const (
	// Succeeded commits the handler's writes with the response.
	Succeeded Verdict = iota
	// Refused stores the response and none of the writes.
	Refused
	// Retryable stores nothing and frees the key.
	Retryable
)

// Handler is the user's code. It returns its response in the stored form.
type Handler func(ctx context.Context) (response []byte, verdict Verdict)

var errRetryable = semel.Definite(errors.New("the handler answered with a failure that may be retried"))

// Serve runs the handler unless the key has a response. It returns a problem,
// or else a response to replay. If it returns neither, the handler ran, and its
// own response may now be sent.
func (s *Server) Serve(ctx context.Context, req Request, handle Handler) (replay []byte, problem *Problem) {
	// A caller that hangs up stops the waiting, but not a handler that has
	// begun: it is likely to come back for the response.
	serving, cancel := context.WithCancel(context.WithoutCancel(ctx))
	defer cancel()
	waiting, stopWaiting := context.WithTimeout(ctx, s.Wait+min(claimWaitOf(ctx), math.MaxInt64-s.Wait))
	defer stopWaiting()
	outliveCaller := context.AfterFunc(waiting, cancel)
	defer outliveCaller()

	// A handler that was left behind may write these at any time.
	var own atomic.Pointer[[]byte]
	x := new(exchange)
	handler := &task.Handler{Route: req.Route, Timeout: s.Timeout, Long: func(ctx context.Context, run *task.Run) error {
		if !outliveCaller() {
			return journal.Interrupted(context.Canceled)
		}
		x.run = run
		response, verdict := handle(context.WithValue(ctx, exchangeKey{}, x))
		if x.forgotten.Load() {
			verdict = Retryable
		}
		own.Store(&response)
		switch verdict {
		case Retryable:
			return errRetryable
		case Refused:
			if err := x.dropWrites(ctx); err != nil {
				return err
			}
		}
		return run.SetResult(response)
	}}
	a := task.Arrival{Identity: req.Identity, Fingerprint: req.Fingerprint, Sent: req.Sent, Message: schema.Message{Header: req.Header}}
	t := s.engine.Serve(serving, handler, a, s.Wait)
	switch {
	case t.Outcome == task.Done, t.Outcome == task.Failed && (x.forgotten.Load() || errors.Is(t.Err, errRetryable)):
		return nil, nil
	case t.Outcome != task.Duplicate || t.Ending != schema.Done:
		return nil, s.problem(ctx, req.Identity, t)
	case t.Erased():
		return nil, Erased()
	case len(t.Value) == 0:
		return nil, Unreadable()
	case own.Load() != nil && bytes.Equal(t.Value, *own.Load()):
		return nil, nil // Its own commit, whose answer was lost.
	}
	return t.Value, nil
}

// exchange is one run of a handler.
type exchange struct {
	run *task.Run
	mu  sync.Mutex
	tx  pgx.Tx

	forgotten atomic.Bool
}

type exchangeKey struct{}

// Tx opens the transaction of the request in ctx, or returns the one that is open.
func Tx(ctx context.Context) (pgx.Tx, error) {
	x, ok := ctx.Value(exchangeKey{}).(*exchange)
	if !ok {
		return nil, fmt.Errorf("semel: only the handler of a request with a key has a transaction: %w", semel.ErrNoKey)
	}
	x.mu.Lock()
	defer x.mu.Unlock()
	tx, err := x.run.Tx(ctx)
	if err != nil || x.tx != nil {
		return tx, err
	}
	if _, err := tx.Exec(ctx, `SAVEPOINT semel_handler`); err != nil {
		return nil, x.run.Spoil(err)
	}
	x.tx = tx
	return tx, nil
}

func hasTx(ctx context.Context) bool {
	x, ok := ctx.Value(exchangeKey{}).(*exchange)
	if !ok {
		return false
	}
	x.mu.Lock()
	defer x.mu.Unlock()
	return x.tx != nil
}

// Forget makes the response to the request in ctx [Retryable], whatever it is,
// and has it sent even if an effect is open.
func Forget(ctx context.Context) {
	if x, ok := ctx.Value(exchangeKey{}).(*exchange); ok {
		x.forgotten.Store(true)
	}
}

// dropWrites undoes what the handler wrote, and mends a transaction in which a
// statement failed, as when a unique violation is answered with 409.
func (x *exchange) dropWrites(ctx context.Context) error {
	x.mu.Lock()
	defer x.mu.Unlock()
	if x.tx == nil {
		return nil
	}
	ctx, cancel := x.run.Engine.Detached(ctx)
	defer cancel()
	_, err := x.tx.Exec(ctx, `ROLLBACK TO SAVEPOINT semel_handler`)
	return err
}

type claimWaitKey struct{}

// WithClaimWait sets how long the request in ctx waits for Postgres before its
// handler begins, in place of the default.
func WithClaimWait(ctx context.Context, wait time.Duration) context.Context {
	return context.WithValue(ctx, claimWaitKey{}, wait)
}

func claimWaitOf(ctx context.Context) time.Duration {
	wait, _ := ctx.Value(claimWaitKey{}).(time.Duration)
	return cmp.Or(wait, claimWait)
}
