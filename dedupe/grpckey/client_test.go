package grpckey_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/semel/semel"
	"github.com/semel/semel/dedupe/grpckey"
	"github.com/semel/semel/internal/testing/wirefault"
)

func (a answer) has(t *testing.T, class semel.Class, wait time.Duration) {
	t.Helper()
	if gotClass, gotWait := semel.Classify(a.err); gotClass != class || gotWait != wait {
		t.Errorf("%v has class %d and wait %s, want %d and %s", a.err, gotClass, gotWait, class, wait)
	}
}

func TestRefusalsAreSorted(t *testing.T) {
	t.Parallel()
	addr := listen(t, func(_ context.Context, req *structpb.Struct) (string, error) {
		st := status.New(codes.Code(req.GetFields()["code"].GetNumberValue()), "no")
		if req.GetFields()["wait"].GetBoolValue() {
			st = must(st.WithDetails(&errdetails.RetryInfo{RetryDelay: durationpb.New(time.Minute)}))
		}
		return "", st.Err()
	})
	own := grpckey.Codes{codes.Aborted: semel.ClassDefinite}
	for _, c := range []struct {
		codes grpckey.Codes
		code  codes.Code
		told  bool
		class semel.Class
		wait  time.Duration
	}{
		{nil, codes.OK, false, semel.Unclassified, 0},
		{nil, codes.InvalidArgument, false, semel.ClassPermanent, 0},
		{nil, codes.ResourceExhausted, true, semel.ClassDefinite, time.Minute},
		{nil, codes.ResourceExhausted, false, semel.ClassUnknown, 0},
		{nil, codes.Unavailable, true, semel.ClassUnknown, 0},
		{nil, codes.Aborted, true, semel.ClassUnknown, 0},
		{own, codes.Aborted, true, semel.ClassDefinite, time.Minute},
		{own, codes.InvalidArgument, false, semel.ClassUnknown, 0},
	} {
		conn := dial(t, addr, grpc.WithUnaryInterceptor(grpckey.Client{Codes: c.codes}.Intercept))
		invoke(t.Context(), conn, place, fmt.Sprintf(`{"code":%d,"wait":%t}`, c.code, c.told)).is(t, c.code, "").has(t, c.class, c.wait)
	}
}

func TestUnavailableIsDefiniteOnlyIfNeverSent(t *testing.T) {
	t.Parallel()
	intercept := grpc.WithUnaryInterceptor(grpckey.Client{}.Intercept)
	var wire atomic.Pointer[wirefault.Proxy]
	addr := listen(t, func(ctx context.Context, _ *structpb.Struct) (string, error) {
		wire.Load().Cut()
		<-ctx.Done()
		return "", nil
	})
	wire.Store(must(wirefault.Start(addr)))
	defer wire.Load().Close()
	invoke(t.Context(), dial(t, wire.Load().Addr(), intercept), place, "{}").is(t, codes.Unavailable, "").has(t, semel.ClassUnknown, 0)

	refuse := grpc.WithContextDialer(func(context.Context, string) (net.Conn, error) { return nil, errors.New("refused") })
	invoke(t.Context(), dial(t, addr, intercept, refuse), place, "{}").is(t, codes.Unavailable, "").has(t, semel.ClassDefinite, 0)
}

func TestRetryPolicyDoesNotResend(t *testing.T) {
	t.Parallel()
	var arrivals atomic.Int64
	addr := listen(t, func(context.Context, *structpb.Struct) (string, error) {
		arrivals.Add(1)
		return "", status.Error(codes.Unavailable, "after the charge")
	})
	policy := grpc.WithDefaultServiceConfig(`{"methodConfig":[{"name":[{}],"retryPolicy":{"maxAttempts":3,
		"initialBackoff":"0.001s","maxBackoff":"0.001s","backoffMultiplier":1,"retryableStatusCodes":["UNAVAILABLE"]}}]}`)
	invoke(t.Context(), dial(t, addr, policy), place, "{}")
	plain := arrivals.Swap(0)
	invoke(t.Context(), dial(t, addr, policy, grpc.WithUnaryInterceptor(grpckey.Client{}.Intercept)), place, "{}").has(t, semel.ClassUnknown, 0)
	if plain != 3 || arrivals.Load() != 1 {
		t.Errorf("the call arrived %d times without the interceptor and %d with it, want 3 and 1", plain, arrivals.Load())
	}
}

func TestIdentitySurvivesTheHop(t *testing.T) {
	t.Parallel()
	s := serve(t, grpckey.Config{Trust: func(context.Context) bool { return true }}, func(ctx context.Context, _ *structpb.Struct) (string, error) {
		return fmt.Sprint(semel.FromContext(ctx)), nil
	})
	conn := dial(t, s.addr, grpc.WithUnaryInterceptor(grpckey.Client{Propagate: true}.Intercept))
	id := semel.Identity{Key: ` "ключ" `, Scope: "büro", Root: "r"}
	ctx := semel.NewContext(t.Context(), id)
	for range 2 {
		for want, ctx := range map[semel.Identity]context.Context{
			id: ctx, id.Child("", "a"): grpckey.Child(ctx, "a"), id.Child("", "b"): grpckey.Child(ctx, "b"), id.Handoff("", "a"): grpckey.Handoff(ctx, "a"),
		} {
			if got := invoke(ctx, conn, place, "{}"); got.reply != fmt.Sprint(want) {
				t.Errorf("got %+v, want %v", got, want)
			}
		}
	}
	s.expect(4, 0)
}

func TestThirdPartySeesOnlyAKey(t *testing.T) {
	t.Parallel()
	conn := dial(t, listen(t, func(ctx context.Context, _ *structpb.Struct) (string, error) {
		md, _ := metadata.FromIncomingContext(ctx)
		return fmt.Sprint(map[string][]string(md)), nil
	}), grpc.WithUnaryInterceptor(grpckey.Client{}.Intercept))
	id := semel.Identity{Key: "k", Scope: "acme"}
	ctx := semel.NewContext(t.Context(), id)
	got := invoke(grpckey.Child(ctx, "a"), conn, place, "{}", "semel-scope", "acme", "semel-root-bin", "r")
	if strings.Contains(got.reply, "semel") || !strings.Contains(got.reply, id.Child("", "a").Key) {
		t.Errorf("the third party saw %+v", got)
	}
	invoke(grpckey.Handoff(ctx, "a"), conn, place, "{}").has(t, semel.ClassPermanent, 0)
}
