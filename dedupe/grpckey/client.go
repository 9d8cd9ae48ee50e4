package grpckey

import (
	"context"
	"fmt"
	"slices"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/journal"
	"github.com/semel/semel/internal/request"
	"github.com/semel/semel/internal/telemetry"
)

// Child returns the context for one call through a [Client], as a new
// operation. Its key is derived from the task in ctx and the name, so two names
// never collide and a retry of either does. The name says which of the task's
// calls this is ("reserve-"+sku), and never holds a time or an attempt number.
func Child(ctx context.Context, name string) context.Context {
	return request.WithCall(ctx, request.Call{Name: name})
}

// Handoff is [Child] for passing the same operation to another agent: the key
// stays, and the hop is derived from the name. It needs [Client.Propagate].
func Handoff(ctx context.Context, name string) context.Context {
	return request.WithCall(ctx, request.Call{Name: name, Handoff: true})
}

// Codes lists the status codes with which a server says that it did nothing:
// [semel.ClassDefinite] if a retry may succeed, [semel.ClassPermanent] if not.
// Every other failure is unknown.
type Codes map[codes.Code]semel.Class

// CommonCodes returns the codes that are permanent at most servers. It has no
// definite one, since gRPC itself reports Unavailable for a connection that was
// lost in mid-call, and ResourceExhausted for a response that was too large.
func CommonCodes() Codes {
	c := Codes{}
	for _, code := range [...]codes.Code{
		codes.InvalidArgument, codes.NotFound, codes.PermissionDenied, codes.FailedPrecondition,
		codes.OutOfRange, codes.Unimplemented, codes.Unauthenticated,
	} {
		c[code] = semel.ClassPermanent
	}
	return c
}

// Client is the interceptor for calls that are unsafe to repeat. The zero value
// is ready for a third party.
type Client struct {
	// Propagate sends the context's scope, hop, lineage and trace with each
	// call. Set it for your own services only. Without it, the semel- identity
	// metadata is removed, so that a third party sees only a key.
	Propagate bool
	// Codes says what the server's status codes mean. The default is
	// [CommonCodes], and also ResourceExhausted as definite if it has a RetryInfo.
	Codes Codes
}

// Intercept is a [grpc.UnaryClientInterceptor]. Put it last in a chain.
//
// It sends the request at most once, whatever the service config's retry
// policy. Its errors keep their status, and have a class for [semel.Classify]:
// definite if no stream was opened, that of [Client.Codes] for a refusal, with
// the wait of its RetryInfo, and otherwise unknown.
func (c Client) Intercept(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn,
	invoke grpc.UnaryInvoker, opts ...grpc.CallOption,
) error {
	ctx, err := c.identify(ctx)
	if err != nil {
		return semel.Permanent(status.Errorf(codes.InvalidArgument, "the call was not sent: %v", err))
	}
	if err := journal.BeforeSending(ctx); err != nil {
		return semel.Definite(fmt.Errorf("the call was not sent: %w", err))
	}
	// gRPC fills in the peer only for a call that had a stream, and with no room
	// to keep the request, it cannot send it again.
	var server peer.Peer
	err = invoke(ctx, method, req, reply, cc, append(slices.Clip(opts), grpc.Peer(&server), grpc.MaxRetryRPCBufferSize(0))...)
	switch {
	case err == nil:
		return nil
	case server.Addr == nil:
		return semel.Definite(fmt.Errorf("the call was not sent: %w", err))
	}
	return c.classify(err)
}

func (c Client) classify(err error) error {
	st := status.Convert(err)
	wait, told := retryDelay(st)
	class := c.Codes[st.Code()]
	if c.Codes == nil {
		if class = CommonCodes()[st.Code()]; told && st.Code() == codes.ResourceExhausted {
			class = semel.ClassDefinite
		}
	}
	switch class {
	case semel.ClassDefinite:
		return semel.RetryAfter(wait, err)
	case semel.ClassPermanent:
		return semel.Permanent(err)
	}
	return semel.Unknown(fmt.Errorf("the call may have arrived: %w", err))
}

func retryDelay(st *status.Status) (time.Duration, bool) {
	for _, detail := range st.Details() {
		if info, ok := detail.(*errdetails.RetryInfo); ok {
			return min(info.GetRetryDelay().AsDuration(), request.MaxRetryAfter), true
		}
	}
	return 0, false
}

func (c Client) identify(ctx context.Context) (context.Context, error) {
	md, _ := metadata.FromOutgoingContext(ctx) // A copy.
	if md == nil {
		md = metadata.MD{}
	}
	// A method may be a read, so a call with no name is left to the server.
	id, err := request.Outgoing(ctx, identityOf(md), c.Propagate, request.MayRead)
	if err != nil {
		return ctx, err
	}
	if setIdentity(md, id); c.Propagate {
		telemetry.Inject(ctx, md)
		telemetry.InjectBaggage(ctx, md)
	}
	return metadata.NewOutgoingContext(ctx, md), nil
}
