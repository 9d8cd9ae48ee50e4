package grpckey_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/semel/semel"
	"github.com/semel/semel/dedupe/grpckey"
	"github.com/semel/semel/internal/testing/testenv"
)

func TestRepeatGetsTheFirstResponse(t *testing.T) {
	t.Parallel()
	s := serve(t, grpckey.Config{}, func(ctx context.Context, req *structpb.Struct) (string, error) {
		if err := errors.Join(
			grpc.SendHeader(ctx, metadata.Pairs("region", "eu", "set-cookie", "secret")), grpc.SetTrailer(ctx, metadata.Pairs("cost-bin", "\xff")),
		); err != nil {
			return "", err
		}
		return placed(ctx, req)
	})
	const request = `{"a":1,"b":2,"c":3,"d":{"e":4,"f":5}}`
	first := s.place("k", request).is(t, codes.OK, "")
	if first.replayed() || len(first.header["set-cookie"]) != 1 {
		t.Errorf("the first response is %+v", first)
	}
	for range 10 { // A map's entries are encoded in any order.
		again := s.place(`"k"`, request).is(t, codes.OK, "")
		if !again.replayed() || again.reply != first.reply || fmt.Sprint(again.header["region"], again.trailer["cost-bin"], again.header["set-cookie"]) != "[eu] [\xff] []" {
			t.Fatalf("the repeat got %+v after %+v", again, first)
		}
	}
	s.place("k", `{"a":2}`).is(t, codes.FailedPrecondition, "KEY_REUSED")
	invoke(t.Context(), s.conn, amend, request, "idempotency-key", "k").is(t, codes.FailedPrecondition, "KEY_REUSED")
	s.place("", request).is(t, codes.InvalidArgument, "KEY_MISSING")
	s.place("", request, "idempotency-key-bin", "\xff").is(t, codes.InvalidArgument, "KEY_INVALID")
	s.place("k", request, "idempotency-key-bin", "other").is(t, codes.InvalidArgument, "KEY_INVALID")
	s.expect(1, 1)
}

func TestFiftyAtOnceEnterOnce(t *testing.T) {
	t.Parallel()
	for _, wait := range []time.Duration{0, testenv.Timeout} {
		held, release := context.WithCancel(t.Context())
		s := serve(t, grpckey.Config{Wait: wait}, func(ctx context.Context, req *structpb.Struct) (string, error) {
			<-held.Done()
			return placed(ctx, req)
		})
		left, answers := 50, make(chan answer, 50)
		for range left {
			go func() { answers <- s.place("k", "{}") }()
		}
		for ; wait == 0 && left > 1; left-- {
			testenv.Receive(t, "a refusal", answers).is(t, codes.Aborted, "RUNNING")
		}
		release()
		replies := map[string]bool{}
		for range left {
			replies[testenv.Receive(t, "a response", answers).is(t, codes.OK, "").reply] = true
		}
		if s.expect(1, 1); len(replies) != 1 {
			t.Errorf("got %d different replies", len(replies))
		}
	}
}

func TestCodeDecidesWhatIsKept(t *testing.T) {
	t.Parallel()
	s := serve(t, grpckey.Config{MaxResponseBytes: 200}, func(ctx context.Context, req *structpb.Struct) (string, error) {
		must(placed(ctx, req))
		switch semel.FromContext(ctx).Key {
		case "panic":
			panic("secret")
		case "large":
			return strings.Repeat("x", 200), nil
		case "doubt":
			return "", semel.Unknown(status.Error(codes.NotFound, "from elsewhere"))
		}
		return "", status.Error(codes.Code(req.GetFields()["code"].GetNumberValue()), semel.NewKey())
	})
	var entered int64
	for code, runs := range map[codes.Code]int64{
		codes.InvalidArgument: 1, codes.NotFound: 1, codes.AlreadyExists: 1, codes.FailedPrecondition: 1, codes.OutOfRange: 1,
		codes.Internal: 2, codes.Unavailable: 2, codes.Aborted: 2, codes.Unauthenticated: 2, codes.ResourceExhausted: 2,
	} {
		request := fmt.Sprintf(`{"code":%d}`, code)
		first, again := s.place(code.String(), request).is(t, code, ""), s.place(code.String(), request).is(t, code, "")
		if same := first.err.Error() == again.err.Error(); same != (runs == 1) || same != again.replayed() {
			t.Errorf("%s: got %+v and %+v", code, first, again)
		}
		entered += runs
	}
	for range 2 {
		s.place("panic", "{}").is(t, codes.Internal, "FAILED")
		s.place("large", "{}").is(t, codes.Internal, "RESPONSE_TOO_LARGE")
		s.place("doubt", "{}").is(t, codes.NotFound, "")
	}
	s.expect(entered+2+1+2, 0)
}

func TestCallersAreKeptApart(t *testing.T) {
	t.Parallel()
	trust := func(ctx context.Context) bool { return tenant(ctx) == "gateway" }
	s := serve(t, grpckey.Config{Trust: trust, Skip: func(method string) bool { return method == amend }},
		func(ctx context.Context, _ *structpb.Struct) (string, error) {
			return fmt.Sprint(semel.FromContext(ctx).Scope, metadata.ValueFromIncomingContext(ctx, "semel-scope")), nil
		})
	for _, c := range []struct{ method, tenant, claim, want string }{
		{place, "acme", "semel-scope", "acme[]"},
		{place, "rival", "semel-scope", "rival[]"},
		{place, "other", "semel-scope-bin", "other[]"},
		{place, "gateway", "semel-scope", "acme[]"}, // The first one's response.
		{amend, "rival", "semel-scope", "rival[]"},
		{amend, "gateway", "semel-scope", "acme[acme]"},
	} {
		if got := invoke(t.Context(), s.conn, c.method, "{}", "idempotency-key", "k", "tenant", c.tenant, c.claim, "acme"); got.reply != c.want {
			t.Errorf("%+v got %+v", c, got)
		}
	}
	s.place("k", "{}", "tenant", "stranger").is(t, codes.PermissionDenied, "CALLER_UNKNOWN")
	if _, err := grpc_health_v1.NewHealthClient(s.conn).Check(t.Context(), &grpc_health_v1.HealthCheckRequest{}); err != nil {
		t.Errorf("a health check needs a key: %v", err)
	}
}

func TestKeyIsMadeAndFieldsCount(t *testing.T) {
	t.Parallel()
	s := serve(t, grpckey.Config{MakeKey: true, Fields: []string{"cents"}}, placed)
	first := s.place("", `{"cents":1,"note":"a"}`).is(t, codes.OK, "")
	key := strings.Join(first.header.Get(semel.HeaderKey), "")
	if again := s.place(key, `{"cents":1,"note":"b"}`); again.reply != first.reply {
		t.Errorf("the key %q got %+v after %+v", key, again, first)
	}
	s.place(key, `{"cents":2,"note":"a"}`).is(t, codes.FailedPrecondition, "KEY_REUSED")
	s.expect(1, 1)
}

func TestClientThatCancelsCanComeBack(t *testing.T) {
	t.Parallel()
	ctx, cancel := context.WithCancel(t.Context())
	held, release := context.WithCancel(t.Context())
	s := serve(t, grpckey.Config{Wait: testenv.Timeout}, func(ctx context.Context, req *structpb.Struct) (string, error) {
		cancel()
		<-held.Done()
		return placed(ctx, req)
	})
	invoke(ctx, s.conn, place, "{}", "idempotency-key", "k").is(t, codes.Canceled, "")
	s.place("", "{}").is(t, codes.InvalidArgument, "KEY_MISSING") // It follows the cancel on one connection.
	release()
	if !s.place("k", "{}").is(t, codes.OK, "").replayed() {
		t.Error("the response was not stored")
	}
	s.expect(1, 1)
}
