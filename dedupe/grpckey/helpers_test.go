package grpckey_test

import (
	"context"
	"errors"
	"net"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/jackc/pgx/v5/pgxpool"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/structpb"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/semel/semel"
	"github.com/semel/semel/dedupe/grpckey"
	"github.com/semel/semel/internal/testing/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

const (
	place = "/shop.Orders/Place"
	amend = "/shop.Orders/Amend"
)

type handler func(ctx context.Context, req *structpb.Struct) (string, error)

// listen serves two methods that share a handler, as generated code would.
func listen(t *testing.T, handle handler, options ...grpc.ServerOption) string {
	t.Helper()
	desc := &grpc.ServiceDesc{ServiceName: "shop.Orders"}
	for _, method := range []string{place, amend} {
		desc.Methods = append(desc.Methods, grpc.MethodDesc{
			MethodName: strings.TrimPrefix(method, "/shop.Orders/"),
			Handler: func(_ any, ctx context.Context, decode func(any) error, intercept grpc.UnaryServerInterceptor) (any, error) {
				req := new(structpb.Struct)
				if err := decode(req); err != nil {
					return nil, err
				}
				call := func(ctx context.Context, _ any) (any, error) {
					reply, err := handle(ctx, req)
					return wrapperspb.String(reply), err
				}
				if intercept == nil {
					return call(ctx, req)
				}
				return intercept(ctx, req, &grpc.UnaryServerInfo{FullMethod: method}, call)
			},
		})
	}
	server := grpc.NewServer(append(options, grpc.WaitForHandlers(true))...)
	server.RegisterService(desc, nil)
	grpc_health_v1.RegisterHealthServer(server, health.NewServer())
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)
	return listener.Addr().String()
}

func dial(t *testing.T, addr string, options ...grpc.DialOption) *grpc.ClientConn {
	conn := must(grpc.NewClient("passthrough:///"+addr, append(options, grpc.WithTransportCredentials(insecure.NewCredentials()))...))
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}

// service is a handler behind the interceptor. Its callers name themselves in
// "tenant", which stands for authentication.
type service struct {
	t       *testing.T
	pool    *pgxpool.Pool
	addr    string
	conn    *grpc.ClientConn
	entered atomic.Int64
}

func tenant(ctx context.Context) string {
	return strings.Join(metadata.ValueFromIncomingContext(ctx, "tenant"), "")
}

func serve(t *testing.T, cfg grpckey.Config, handle handler) *service {
	t.Helper()
	s := &service{t: t, pool: testenv.Pool(t, testenv.MigratedDatabase(t))}
	must(s.pool.Exec(t.Context(), `CREATE TABLE orders (key text)`))
	cfg.Pool, cfg.Name, cfg.Logger = s.pool, "orders", testenv.Logger(t)
	cfg.Scope = func(ctx context.Context) (string, error) {
		if tenant(ctx) == "stranger" {
			return "", errors.New("no such tenant")
		}
		return tenant(ctx), nil
	}
	s.addr = listen(t, func(ctx context.Context, req *structpb.Struct) (string, error) {
		s.entered.Add(1)
		return handle(ctx, req)
	}, grpc.UnaryInterceptor(must(grpckey.New(cfg)).Intercept))
	s.conn = dial(t, s.addr)
	return s
}

// placed writes a row and answers with something that no second run would.
func placed(ctx context.Context, _ *structpb.Struct) (string, error) {
	_, err := must(grpckey.Tx(ctx)).Exec(ctx, `INSERT INTO orders VALUES ($1)`, semel.FromContext(ctx).Key)
	return semel.NewKey(), err
}

func (s *service) expect(entered, orders int64) {
	s.t.Helper()
	var rows int64
	if err := s.pool.QueryRow(s.t.Context(), `SELECT count(*) FROM orders`).Scan(&rows); err != nil || s.entered.Load() != entered || rows != orders {
		s.t.Errorf("the handler ran %d times and left %d orders (%v), want %d and %d", s.entered.Load(), rows, err, entered, orders)
	}
}

type answer struct {
	reply           string
	err             error
	header, trailer metadata.MD
}

func (a answer) replayed() bool { return len(a.header.Get(grpckey.HeaderReplayed)) > 0 }

// is fails the test unless the answer has the code and the ErrorInfo's reason.
func (a answer) is(t *testing.T, code codes.Code, reason string) answer {
	t.Helper()
	var got string
	for _, detail := range status.Convert(a.err).Details() {
		if info, ok := detail.(*errdetails.ErrorInfo); ok {
			got = info.GetReason()
		}
	}
	if status.Code(a.err) != code || got != reason {
		t.Errorf("got %v (%s), want %s (%s)", a.err, got, code, reason)
	}
	return a
}

// invoke sends a request that is written as JSON.
func invoke(ctx context.Context, conn *grpc.ClientConn, method, request string, pairs ...string) (a answer) {
	req, reply := new(structpb.Struct), new(wrapperspb.StringValue)
	if a.err = req.UnmarshalJSON([]byte(request)); a.err == nil {
		a.err = conn.Invoke(metadata.AppendToOutgoingContext(ctx, pairs...), method, req, reply, grpc.Header(&a.header), grpc.Trailer(&a.trailer))
	}
	a.reply = reply.GetValue()
	return a
}

func (s *service) place(key, request string, pairs ...string) answer {
	if key != "" {
		pairs = append(pairs, "idempotency-key", key)
	}
	return invoke(s.t.Context(), s.conn, place, request, pairs...)
}
