package mcptool

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/modelcontextprotocol/go-sdk/mcp"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/trace"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/request"
	"github.com/semel/semel/internal/request/mcpmeta"
	"github.com/semel/semel/internal/task"
)

// ServerConfig configures [Middleware]. Pool, Name and Scope are required.
type ServerConfig struct {
	// Pool is the database that migrations.Up has prepared.
	Pool *pgxpool.Pool
	// Name is the server's name in the inbox. All copies of a server share it,
	// and a new name forgets every key.
	Name string
	// Schema holds Semel's tables. The default is "semel".
	Schema string

	// Scope returns the tenant or user that a call is from, as your
	// authentication has found it. It must be the same on a retry. Callers who
	// share a scope can read each other's results. With a single tenant, return
	// an empty string.
	Scope func(ctx context.Context, req *mcp.CallToolRequest) (string, error)
	// ReadOnly names the tools that change nothing. Their calls run as they would without
	// the middleware, with no record and no [Tx].
	ReadOnly []string

	// Timeout ends a tool's context, which a client's leaving does not. A repeat
	// waits as long for a call that is running. The default is 5 minutes.
	Timeout time.Duration
	// Lease is how long a key stays busy after its server has died, and how long
	// its transaction may sit idle. The default is 30 seconds.
	Lease time.Duration
	// Retention is how long a result is replayed after it was last asked for.
	// The default is 7 days, and the least is 24 hours.
	Retention time.Duration

	// Logger defaults to [slog.Default].
	Logger *slog.Logger
	// TracerProvider defaults to OpenTelemetry's global one.
	TracerProvider trace.TracerProvider
	// MeterProvider defaults to OpenTelemetry's global one.
	MeterProvider metric.MeterProvider
}

// Middleware returns what to pass to [mcp.Server.AddReceivingMiddleware]. It runs
// a tool once for each key, and commits the tool's writes to [Tx] with its result.
// A call with no key gets a random one, and so is never taken for a repeat.
//
// A result with IsError is stored too, but its writes are rolled back. Nothing is
// stored, and the key stays free, if the tool asks for more input, returns a
// protocol error, or returns an error that is [semel.Definite]. A result may be 4 MiB.
func Middleware(cfg ServerConfig) (mcp.Middleware, error) {
	if cfg.Scope == nil {
		return nil, errors.New("semel: ServerConfig.Scope is required, so that one caller never gets another's result; " +
			"with a single tenant, let it return an empty string")
	}
	timeout := cmp.Or(cfg.Timeout, request.DefaultTimeout)
	inbox, err := request.NewServer(request.Config{
		Timeout: timeout, Wait: max(timeout, 0), MaxResponse: request.MaxResponse,
		Engine: task.Config{
			Pool: cfg.Pool, Name: cfg.Name, Schema: cfg.Schema, Lease: cfg.Lease, Retention: cfg.Retention,
			Logger: cfg.Logger, TracerProvider: cfg.TracerProvider, MeterProvider: cfg.MeterProvider,
		},
	})
	if err != nil {
		return nil, err
	}
	return func(next mcp.MethodHandler) mcp.MethodHandler {
		g := guard{cfg, inbox, next}
		return func(ctx context.Context, method string, req mcp.Request) (mcp.Result, error) {
			call, ok := req.(*mcp.CallToolRequest)
			if !ok || call.Params == nil || slices.Contains(cfg.ReadOnly, call.Params.Name) {
				return next(ctx, method, req)
			}
			return g.serve(ctx, method, call)
		}
	}, nil
}

// Tx opens the transaction of the call in ctx, or returns the one that is open.
// The middleware commits it. Effects and memos are refused once it is open.
func Tx(ctx context.Context) (pgx.Tx, error) { return request.Tx(ctx) }

type guard struct {
	ServerConfig
	inbox *request.Server
	next  mcp.MethodHandler
}

// outcome is what a tool returned.
type outcome struct {
	result mcp.Result
	err    error
}

func (g guard) serve(ctx context.Context, method string, call *mcp.CallToolRequest) (mcp.Result, error) {
	id, problem := g.identify(ctx, call)
	if problem != nil {
		return forClient(call, problemResult(problem))
	}
	req := request.Request{Route: "MCP", Identity: id, Fingerprint: mcpmeta.Fingerprint(call.Params.Name, call.Params.Arguments)}
	if call.Extra != nil {
		req.Header = call.Extra.Header
	}
	ran := make(chan outcome, 1)
	replay, problem := g.inbox.Serve(ctx, req, func(ctx context.Context) ([]byte, request.Verdict) {
		result, err := g.next(ctx, method, call)
		own := outcome{result, err}
		stored, verdict := own.judge()
		if len(stored) > request.MaxResponse {
			own.result, own.err = forClient(call, problemResult(request.ResponseTooLarge(request.MaxResponse)))
			stored, verdict = own.judge()
		}
		// Of several runs for one request, the last counts.
		if len(ran) > 0 {
			<-ran
		}
		ran <- own
		return stored, verdict
	})
	switch {
	case problem != nil:
		return forClient(call, problemResult(problem))
	case replay == nil:
		own := <-ran
		return own.result, own.err
	}
	result := new(mcp.CallToolResult)
	if err := json.Unmarshal(replay, result); err != nil {
		return forClient(call, problemResult(request.Unreadable()))
	}
	if result.Meta == nil {
		result.Meta = mcp.Meta{}
	}
	result.Meta[mcpmeta.Replayed] = true
	// Decoding would round large numbers.
	var exact struct{ StructuredContent json.RawMessage }
	if json.Unmarshal(replay, &exact) == nil && exact.StructuredContent != nil {
		result.StructuredContent = exact.StructuredContent
	}
	return forClient(call, result)
}

func (g guard) identify(ctx context.Context, call *mcp.CallToolRequest) (semel.Identity, *request.Problem) {
	var meta map[string]json.RawMessage
	encoded, err := json.Marshal(call.Params.Meta)
	if err == nil {
		err = json.Unmarshal(encoded, &meta)
	}
	var id semel.Identity
	if err == nil {
		id.Key, err = mcpmeta.KeyOf(meta)
	}
	if err != nil {
		return id, &request.Problem{Code: request.CodeKeyInvalid, Detail: fmt.Sprintf("The call was not run: %v.", err)}
	}
	id.Key = cmp.Or(id.Key, semel.NewKey())
	id.Scope, err = g.Scope(ctx, call)
	if err != nil || id.Validate() != nil {
		return id, &request.Problem{Code: request.CodeNoScope, Detail: "The server cannot tell whose call this is."}
	}
	return id, nil
}

// judge returns the result to store, and what it means for the key.
func (o *outcome) judge() ([]byte, request.Verdict) {
	result, _ := o.result.(*mcp.CallToolResult)
	if o.err != nil || result == nil || result.InputRequests != nil || worthRetrying(result.GetError()) {
		return nil, request.Retryable
	}
	stored, err := json.Marshal(result)
	switch {
	case err != nil:
		o.result, o.err = nil, err
		return nil, request.Retryable
	case result.IsError:
		return stored, request.Refused
	}
	return stored, request.Succeeded
}

// worthRetrying includes Postgres's passing troubles, which say nothing about the call.
func worthRetrying(err error) bool {
	class, _ := semel.Classify(err)
	return class == semel.ClassDefinite || pg.Code(err) != "" && (pg.Outage(err) || pg.Collision(err))
}

func problemResult(p *request.Problem) *mcp.CallToolResult {
	result := failed(p.Detail)
	result.Meta = mcp.Meta{mcpmeta.Problem: string(p.Code)}
	return result
}

// forClient gives a result the type that revision 2026-07-28 requires, which the
// SDK lets only its decoder set.
func forClient(call *mcp.CallToolRequest, result *mcp.CallToolResult) (mcp.Result, error) {
	if call.Params.Meta[mcp.MetaKeyProtocolVersion] == nil {
		return result, nil
	}
	typed := new(mcp.CallToolResult)
	if err := json.Unmarshal([]byte(`{"resultType":"complete"}`), typed); err != nil {
		return nil, err
	}
	typed.Meta, typed.Content, typed.StructuredContent, typed.IsError = result.Meta, result.Content, result.StructuredContent, result.IsError
	return typed, nil
}
