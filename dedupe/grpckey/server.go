package grpckey

import (
	"context"
	"strings"

	"github.com/jackc/pgx/v5"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/descriptorpb"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/canon"
	"github.com/semel/semel/internal/request"
	"github.com/semel/semel/internal/task"
)

// HeaderReplayed is set to "true" in the header of a response that comes from
// the inbox.
const HeaderReplayed = "idempotent-replayed"

// Server runs a unary handler once for each key. It is safe for concurrent use,
// and needs no closing.
type Server struct {
	cfg    Config
	server *request.Server
}

// New checks cfg and fills in its defaults. It does not touch the database.
func New(cfg Config) (*Server, error) {
	if cfg.Scope == nil && cfg.Trust == nil {
		return nil, request.ErrNoScopeRule
	}
	shared := request.Config{Wait: cfg.Wait, Timeout: cfg.Timeout, MaxResponse: cfg.MaxResponseBytes, MaxInFlight: cfg.MaxBytesInFlight}
	shared.Engine = task.Config{
		Pool: cfg.Pool, Name: cfg.Name, Schema: cfg.Schema, Lease: cfg.Lease, Retention: cfg.Retention,
		Isolation: cfg.Isolation, OnBegin: cfg.OnBegin,
		Logger: cfg.Logger, TracerProvider: cfg.TracerProvider, MeterProvider: cfg.MeterProvider,
	}
	server, err := request.NewServer(shared)
	if err != nil {
		return nil, err
	}
	return &Server{cfg: cfg, server: server}, nil
}

// Tx opens the transaction of the call that ctx belongs to, or returns the one
// that is open. It commits with the key and the response, after the handler has
// returned, and cannot be ended by hand. Call effects and memos first.
func Tx(ctx context.Context) (pgx.Tx, error) { return request.Tx(ctx) }

// Intercept is a [grpc.UnaryServerInterceptor] for protobuf services. Put it
// after your authentication, since a replay does not reach the handler.
//
// A response is stored together with the handler's writes. InvalidArgument,
// NotFound, AlreadyExists, FailedPrecondition and OutOfRange are stored without
// them. Any other error, or a panic, stores nothing, and a retry runs the
// handler again; effects and memos under the call's context are kept for it.
func (s *Server) Intercept(ctx context.Context, req any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
	skip := reads(info.FullMethod) || s.cfg.Skip != nil && s.cfg.Skip(info.FullMethod)
	ctx, md, id, problem := s.identify(ctx, skip)
	switch {
	case skip, problem == nil && id.Key == "" && s.cfg.Optional && !s.cfg.MakeKey:
		return handler(semel.NewContext(ctx, semel.Identity{Scope: id.Scope}), req)
	case problem != nil:
		return nil, s.refuse(ctx, problem)
	case id.Key == "" && !s.cfg.MakeKey:
		return nil, s.refuse(ctx, request.KeyMissing())
	case id.Key == "":
		id.Key = semel.NewKey()
		_ = grpc.SetHeader(ctx, metadata.Pairs(semel.HeaderKey, id.Key)) // It fails only if the caller has gone.
	}
	message, ok := asMessage(req)
	if !ok {
		return nil, status.Errorf(codes.Internal, "grpckey: the request is a %T, and not a protobuf message", req)
	}
	return s.serve(ctx, request.Request{Route: info.FullMethod, Identity: id, Header: md}, message, func(ctx context.Context) (any, error) {
		return handler(ctx, req)
	})
}

func (s *Server) serve(ctx context.Context, call request.Request, message proto.Message, handle func(context.Context) (any, error)) (any, error) {
	room, size := s.server.Allow(), proto.Size(message)
	defer room.Release()
	var err error
	hasRoom := room.Adopt(size) &&
		room.Parse(ctx, request.ParseCopies*size, func() { call.Fingerprint, err = s.fingerprint(call.Route, message) }) &&
		room.Start(request.HeaderSize(call.Header))
	switch {
	case err != nil:
		return nil, err
	case !hasRoom:
		return nil, s.refuse(ctx, request.Overloaded())
	}

	rec := &recorder{method: call.Route, limit: s.server.MaxResponse}
	replay, problem := s.server.Serve(ctx, call, func(ctx context.Context) ([]byte, request.Verdict) {
		response, err := handle(grpc.NewContextWithServerTransportStream(ctx, rec))
		if message, ok := asMessage(response); ok && !room.Grow(ctx, min(proto.Size(message), rec.limit)) {
			response, err = nil, s.refuse(ctx, request.Overloaded())
		}
		return rec.finish(response, err)
	})
	switch {
	case problem != nil:
		return nil, s.refuse(ctx, problem)
	case replay == nil:
		return rec.send(ctx)
	case !room.Send(2 * len(replay)): // As it is stored, and decoded.
		return nil, s.refuse(ctx, request.Overloaded())
	}
	return sendStored(ctx, replay)
}

func (s *Server) refuse(ctx context.Context, problem *request.Problem) error {
	s.server.Count(ctx, problem)
	return statusOf(problem).Err()
}

// identify returns ctx without the claims that are not believed, so that neither
// Scope nor the handler can believe them.
func (s *Server) identify(ctx context.Context, skip bool) (context.Context, metadata.MD, semel.Identity, *request.Problem) {
	md, _ := metadata.FromIncomingContext(ctx) // A copy.
	trusted := s.cfg.Trust != nil && s.cfg.Trust(ctx)
	if !trusted {
		request.DropClaims(md)
		ctx = metadata.NewIncomingContext(ctx, md)
	}
	var scope func() (string, error)
	if s.cfg.Scope != nil {
		scope = func() (string, error) { return s.cfg.Scope(ctx) }
	}
	header := identityOf(md)
	if skip {
		// A bad key must not cost a read its scope.
		header = metadata.MD{semel.HeaderScope: metadata.MD(header).Get(semel.HeaderScope)}
	}
	id, problem := request.Incoming(header, trusted, scope)
	return ctx, md, id, problem
}

// fingerprint uses the request's JSON form, since protobuf's bytes are not the
// same from one release or language to the next.
func (s *Server) fingerprint(method string, message proto.Message) ([]byte, error) {
	payload, err := protojson.MarshalOptions{UseProtoNames: true, UseEnumNumbers: true}.Marshal(message)
	if err == nil {
		if fingerprint, err := canon.Fingerprint(method, payload, s.cfg.Fields...); err == nil {
			return fingerprint, nil
		}
	}
	// It has an Any whose type this program lacks, or very deep nesting.
	if payload, err = (proto.MarshalOptions{Deterministic: true}).Marshal(message); err != nil {
		return nil, status.Errorf(codes.InvalidArgument, "grpckey: the request cannot be encoded: %v", err)
	}
	fingerprint, _ := canon.Fingerprint(method, payload, s.cfg.Fields...) // Bytes count as they are.
	return fingerprint, nil
}

// reads reports whether a method is known to change nothing.
func reads(fullMethod string) bool {
	if strings.HasPrefix(fullMethod, "/grpc.health.v1.Health/") {
		return true
	}
	name := strings.Replace(strings.TrimPrefix(fullMethod, "/"), "/", ".", 1)
	descriptor, _ := protoregistry.GlobalFiles.FindDescriptorByName(protoreflect.FullName(name)) // Nil if unknown.
	method, ok := descriptor.(protoreflect.MethodDescriptor)
	if !ok {
		return false
	}
	options, _ := method.Options().(*descriptorpb.MethodOptions)
	return options.GetIdempotencyLevel() == descriptorpb.MethodOptions_NO_SIDE_EFFECTS
}
