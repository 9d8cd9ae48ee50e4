package grpckey_test

import (
	"context"
	"strings"
	"sync"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/semel/semel/dedupe/grpckey"
	"github.com/semel/semel/internal/request"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/internal/testing/wirefault"
)

// placeSoon makes a call with no deadline of its own, which must still be answered.
func (s *service) placeSoon(key string) answer {
	answered := make(chan answer, 1)
	go func() { answered <- s.place(key, `{}`) }()
	return testenv.Receive(s.t, "the answer", answered)
}

func TestHandlerThatOverrunsItsTimeoutFreesTheKey(t *testing.T) {
	t.Parallel()
	s := serve(t, grpckey.Config{Timeout: 50 * time.Millisecond}, func(ctx context.Context, _ *structpb.Struct) (string, error) {
		<-ctx.Done()
		return "", status.FromContextError(ctx.Err()).Err()
	})
	s.placeSoon("k").is(t, codes.DeadlineExceeded, "")
	s.placeSoon("k").is(t, codes.DeadlineExceeded, "")
	s.expect(2, 0)
}

func TestRepeatWaitsForARunningCallOnlySoLong(t *testing.T) {
	t.Parallel()
	const wait = 300 * time.Millisecond
	entered, proceed, first := make(chan struct{}), make(chan struct{}), make(chan answer, 1)
	s := serve(t, grpckey.Config{Wait: wait}, func(ctx context.Context, req *structpb.Struct) (string, error) {
		close(entered)
		<-proceed
		return placed(ctx, req)
	})
	go func() { first <- s.place("k", `{}`) }()
	testenv.Receive(t, "the first call", entered)
	start := time.Now()
	s.placeSoon("k").is(t, codes.Aborted, "RUNNING")
	if took := time.Since(start); took < wait {
		t.Errorf("the repeat was refused after %s", took)
	}
	close(proceed)
	testenv.Receive(t, "the first answer", first).is(t, codes.OK, "")
	s.expect(1, 1)
}

func TestSilentPostgresMakesACallUnavailable(t *testing.T) {
	t.Parallel()
	healthy := serve(t, grpckey.Config{}, placed)
	wire := must(wirefault.StartPostgres(healthy.pool.Config().ConnString()))
	server := must(grpckey.New(grpckey.Config{
		Pool: testenv.Pool(t, wire.URL()), Name: "orders", Logger: testenv.Logger(t),
		Scope: func(context.Context) (string, error) { return "", nil },
	}))
	impatient := func(ctx context.Context, req any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
		return next(request.WithClaimWait(ctx, 100*time.Millisecond), req)
	}
	cutOff := &service{t: t, conn: dial(t, listen(t, placed, grpc.ChainUnaryInterceptor(impatient, server.Intercept)))}
	t.Cleanup(wire.Close)
	wire.BlackHole()
	cutOff.placeSoon("k").is(t, codes.Unavailable, "UNAVAILABLE")
	healthy.place("k", `{}`).is(t, codes.OK, "")
	healthy.expect(1, 1)
}

func TestCallsBeyondTheBudgetAreRefusedAndSmallOnesPass(t *testing.T) {
	t.Parallel()
	entered, large := make(chan struct{}), `{"text":"`+strings.Repeat("x", 3<<20)+`"}`
	proceed, open := context.WithCancel(t.Context())
	s := serve(t, grpckey.Config{MaxBytesInFlight: 64 << 20}, func(ctx context.Context, req *structpb.Struct) (string, error) {
		if len(req.GetFields()) > 0 && proceed.Err() == nil {
			entered <- struct{}{}
			<-proceed.Done()
		}
		return placed(ctx, req)
	})
	var running sync.WaitGroup
	for _, key := range []string{"1", "2", "3"} {
		running.Go(func() { s.place(key, large).is(t, codes.OK, "") })
		testenv.Receive(t, "a large call", entered)
	}
	s.place("4", large).is(t, codes.Unavailable, "OVERLOADED")
	s.place("small", `{}`).is(t, codes.OK, "")
	open()
	running.Wait()
	s.place("4", large).is(t, codes.OK, "")
	s.expect(5, 5)
}
