package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"net/url"

	"github.com/modelcontextprotocol/go-sdk/mcp"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/semel/semel"
	"github.com/semel/semel/dedupe/grpckey"
	"github.com/semel/semel/dedupe/httpkey"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/effect/httpmemo"
	"github.com/semel/semel/internal/request/gateway"
	"github.com/semel/semel/internal/request/mcpmeta"
	"github.com/semel/semel/internal/request/proxy"
	"github.com/semel/semel/mcptool"
)

// Every server here answers with what it was sent.

func (r *rig) listen(handler http.Handler) *url.URL {
	server := httptest.NewServer(handler)
	r.closers = append(r.closers, func() error { server.CloseClientConnections(); server.Close(); return nil })
	return &url.URL{Scheme: "http", Host: server.Listener.Addr().String()}
}

func post(ctx context.Context, via http.RoundTripper, to *url.URL, body []byte) ([]byte, error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, to.String(), bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	req.Header = http.Header{"Content-Type": {"application/json"}, semel.HeaderKey: {semel.FromContext(ctx).Key}}
	resp, err := via.RoundTrip(req)
	if err != nil {
		return nil, err
	}
	defer resp.Body.Close()
	answer, err := io.ReadAll(resp.Body)
	if err == nil && !bytes.Equal(answer, body) {
		err = fmt.Errorf("the answer is %s: %.200s", resp.Status, answer)
	}
	return answer, err
}

func (r *rig) httpRows(context.Context) ([]row, error) {
	echo := http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		body, _ := io.ReadAll(req.Body) // The caller checks the answer.
		w.Header().Set("Content-Type", "application/json")
		_, _ = w.Write(body)
	})
	upstream := r.listen(echo)
	keys, keysErr := httpkey.New(httpkey.Config{Pool: r.pool, Name: "http", Scope: noScope[*http.Request]})
	front, frontErr := proxy.New(proxy.Config{Pool: r.pool, Upstream: upstream})
	if err := errors.Join(keysErr, frontErr); err != nil {
		return nil, err
	}
	posting := func(to *url.URL) operation {
		return func(ctx context.Context, o *order) error {
			return failure(post(ctx, http.DefaultTransport, to, o.json))
		}
	}
	call := func(ctx context.Context, _ string, in document) (out document, err error) {
		body, _ := json.Marshal(in) // It always encodes.
		if body, err = post(ctx, http.DefaultTransport, upstream, body); err == nil {
			err = json.Unmarshal(body, &out)
		}
		return out, err
	}
	calling := func(ctx context.Context, o *order) error { return o.check(call(ctx, "", o.document)) }
	const bytesPost, typedPost = "An HTTP POST", "An HTTP POST, encoded and decoded"
	return []row{
		{name: "`httpkey`", bareName: bytesPost, bare: posting(upstream), timed: posting(r.listen(keys.Wrap(echo)))},
		{name: "`semel proxy`", bareName: bytesPost, bare: posting(upstream), timed: posting(r.listen(front))},
		{name: "`httpmemo`", bareName: bytesPost, bare: posting(upstream), timed: func(ctx context.Context, o *order) error {
			return failure(post(httpmemo.Name(r.ledger.Context(ctx), "ask"), new(httpmemo.Transport), upstream, o.json))
		}},
		{name: "`effect.Memo`", bareName: typedPost, bare: calling, timed: func(ctx context.Context, o *order) error {
			return o.check(effect.Memo(r.ledger.Context(ctx), "ask", func(ctx context.Context) (document, error) { return call(ctx, "", o.document) }))
		}},
		{name: "`Effect.Do`, with a `Ledger`", bareName: typedPost, bare: calling, timed: func(ctx context.Context, o *order) error {
			return o.check(effect.Effect[document, document]{Name: "place", Call: call}.Do(r.ledger.Context(ctx), "order", o.document))
		}},
	}, nil
}

func (r *rig) grpcRows(context.Context) ([]row, error) {
	keys, err := grpckey.New(grpckey.Config{Pool: r.pool, Name: "grpc", Scope: noScope[context.Context]})
	if err != nil {
		return nil, err
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	server := grpc.NewServer(grpc.UnknownServiceHandler(func(_ any, stream grpc.ServerStream) error {
		request := new(structpb.Struct)
		if err := stream.RecvMsg(request); err != nil {
			return err
		}
		method, _ := grpc.MethodFromServerStream(stream)
		if method == "/Echo/Bare" {
			return stream.SendMsg(request)
		}
		answer, err := keys.Intercept(stream.Context(), request, &grpc.UnaryServerInfo{FullMethod: method},
			func(_ context.Context, request any) (any, error) { return request, nil })
		if err != nil {
			return err
		}
		return stream.SendMsg(answer)
	}))
	go func() { _ = server.Serve(listener) }() // If it fails, so do the calls.
	r.closers = append(r.closers, func() error { server.Stop(); return nil })
	conn, err := grpc.NewClient(listener.Addr().String(), grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		return nil, err
	}
	r.closers = append(r.closers, conn.Close)
	request := new(structpb.Struct)
	calling := func(method string) operation {
		return func(ctx context.Context, o *order) error {
			return conn.Invoke(metadata.AppendToOutgoingContext(ctx, semel.HeaderKey, o.ID), method, request, new(structpb.Struct))
		}
	}
	return []row{{
		name: "`grpckey`", bareName: "A gRPC call with a `Struct`", bare: calling("/Echo/Bare"), timed: calling("/Echo/Keyed"),
		prepare: func(_ context.Context, o *order) error { return request.UnmarshalJSON(o.json) },
	}}, nil
}

func (r *rig) toolServer(middleware ...mcp.Middleware) *url.URL {
	server := mcp.NewServer(&mcp.Implementation{Name: "echo"}, nil)
	server.AddReceivingMiddleware(middleware...)
	server.AddTool(&mcp.Tool{Name: "place", InputSchema: json.RawMessage(`{"type":"object"}`)},
		func(_ context.Context, call *mcp.CallToolRequest) (*mcp.CallToolResult, error) {
			return &mcp.CallToolResult{Content: []mcp.Content{&mcp.TextContent{Text: string(call.Params.Arguments)}}}, nil
		})
	return r.listen(mcp.NewStreamableHTTPHandler(func(*http.Request) *mcp.Server { return server }, nil))
}

func toolFailure(result *mcp.CallToolResult, err error) error {
	if err == nil && result.IsError {
		said, _ := json.Marshal(result) // It has just been decoded.
		return fmt.Errorf("the tool failed: %s", said)
	}
	return err
}

func (r *rig) mcpRows(ctx context.Context) ([]row, error) {
	guard, err := mcptool.Middleware(mcptool.ServerConfig{
		Pool: r.pool, Name: "tools", Scope: func(context.Context, *mcp.CallToolRequest) (string, error) { return "", nil },
	})
	if err != nil {
		return nil, err
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	upstream := r.toolServer()
	r.serve(ctx, func(ctx context.Context) error {
		return gateway.ServeHTTP(ctx, gateway.Config{Pool: r.pool, Lease: gateway.DefaultLease, Logger: slog.Default()}, upstream, listener)
	})
	var sessions []*mcp.ClientSession
	for _, endpoint := range []string{upstream.String(), r.toolServer(guard).String(), "http://" + listener.Addr().String()} {
		session, err := mcp.NewClient(&mcp.Implementation{Name: "bench"}, nil).Connect(ctx, &mcp.StreamableClientTransport{Endpoint: endpoint}, nil)
		if err != nil {
			return nil, err
		}
		sessions, r.closers = append(sessions, session), append(r.closers, session.Close)
	}
	calling := func(session *mcp.ClientSession) operation {
		return func(ctx context.Context, o *order) error {
			return toolFailure(session.CallTool(ctx, &mcp.CallToolParams{Name: "place", Arguments: json.RawMessage(o.json), Meta: mcp.Meta{mcpmeta.Key: o.ID}}))
		}
	}
	tools, err := mcptool.Open(r.ledger.Context(semel.WithKey(ctx, "open")), sessions[0], mcptool.Config{Name: "shop"})
	const toolCall = "A tool call over HTTP"
	bare := calling(sessions[0])
	return []row{
		{name: "`mcptool.Middleware`", bareName: toolCall, bare: bare, timed: calling(sessions[1])},
		{name: "`semel mcp`", bareName: toolCall, bare: bare, timed: calling(sessions[2])},
		{name: "`mcptool.Tools.Call`", bareName: toolCall, bare: bare, timed: func(ctx context.Context, o *order) error {
			return toolFailure(tools.Call(r.ledger.Context(ctx), "place", o.json))
		}},
	}, err
}
