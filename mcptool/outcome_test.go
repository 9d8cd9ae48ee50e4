package mcptool_test

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/modelcontextprotocol/go-sdk/jsonrpc"
	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/semel/semel"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/mcptool"
)

// open begins a run of the task with the key, and returns a way to buy a lamp in it.
func (s *shop) open(key string) func() error {
	ctx := s.ledger.Context(semel.WithKey(s.t.Context(), key))
	tools, err := mcptool.Open(ctx, s.session, mcptool.Config{Name: key})
	must(s.t, err)
	return func() error {
		_, err := tools.Call(ctx, "buy", json.RawMessage(`{"item":"lamp"}`))
		return err
	}
}

func (s *shop) wantClass(what string, err error, want semel.Class) {
	s.t.Helper()
	if class, _ := semel.Classify(err); class != want {
		s.t.Errorf("%s: got %v, which is of the class %v, want %v", what, err, class, want)
	}
}

func TestOnlyARefusalOverHTTPLetsACallBeTriedAgain(t *testing.T) {
	s := newShop(t)
	const lost = `{"jsonrpc":"2.0","id":1,"error":{"code":-32001,"message":"%s"}}`
	for i, c := range []struct {
		status int
		body   string
		want   semel.Class
	}{
		{429, "slow down", semel.ClassDefinite}, {401, "sign in", semel.ClassDefinite}, {404, fmt.Sprintf(lost, "Session not found"), semel.ClassDefinite},
		{424, "failed", semel.ClassUnknown}, {503, "later", semel.ClassUnknown}, {400, fmt.Sprintf(lost, "Request timed out"), semel.ClassUnknown},
	} {
		s.connect()
		buy := s.open(fmt.Sprint("task-", i))
		s.refusal.Store(new(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { http.Error(w, c.body, c.status) })))
		s.wantClass(fmt.Sprint(c.status), buy(), c.want)
	}
	s.connect()
	must(t, s.open("task-0")())
	s.want("", "", 1)
}

func TestACallToAServerThatIsDownOrASessionThatHasEndedIsTriedAgain(t *testing.T) {
	s := newShop(t)
	buy := s.open("ended")
	must(t, s.session.Close())
	s.wantClass("a closed session", buy(), semel.ClassDefinite)

	s.connect()
	buy = s.open("down")
	s.web.Close()
	s.wantClass("a server that is down", buy(), semel.ClassDefinite)
}

func TestAnErrorThatAToolPassesOnLeavesItsCallUnknown(t *testing.T) {
	s := newShop(t)
	for i, failure := range []*jsonrpc.Error{
		{Code: -32601}, {Code: -32600}, {Code: -32001}, {Code: -32003}, {Code: -32005, Message: `sending "tools/call": Too Many Requests`},
	} {
		s.next(func() error { return failure })
		s.wantClass(fmt.Sprint(failure.Code), s.open(fmt.Sprint("task-", i))(), semel.ClassUnknown)
	}
}

func TestTheRefusalOfAnotherCallSaysNothingOfOneThatIsRunning(t *testing.T) {
	s := newShop(t)
	running, ended, buy, other := make(chan struct{}), make(chan error, 1), s.open("running"), s.open("refused")
	s.refusal.Store(new(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "text/event-stream")
		_ = http.NewResponseController(w).Flush()
		close(running)
		<-t.Context().Done()
	})))
	go func() { ended <- buy() }()
	<-running
	s.refusal.Store(new(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { http.Error(w, "sign in", http.StatusUnauthorized) })))
	s.wantClass("the refused call", other(), semel.ClassDefinite)
	s.wantClass("the running call", testenv.Receive(t, "the running call's end", ended), semel.ClassUnknown)
}

func TestAMisspeltArgumentIsRefused(t *testing.T) {
	s := newShop(t)
	for _, cfg := range []mcptool.Config{
		{Name: "shop", Effects: map[string]mcptool.Effect{"buy": {Fields: []string{"item", "itme"}}}},
		{Name: "shop", KeyArguments: map[string]string{"buy": "itme"}},
	} {
		if _, err := mcptool.Open(s.ledger.Context(semel.WithKey(t.Context(), "task")), s.session, cfg); !strings.Contains(fmt.Sprint(err), "itme") {
			t.Errorf("got %v", err)
		}
	}
}

func TestACallThatSchemaVersion2StoredIsReplayed(t *testing.T) {
	s := newShop(t)
	ctx := s.ledger.Context(semel.WithKey(t.Context(), "task"))
	for n := 1; n <= 2; n++ {
		stored := mcptool.Effect{Name: "shop.buy", Call: func(context.Context, string, json.RawMessage) (*mcp.CallToolResult, error) {
			return saying(70 + n), nil
		}}
		_, err := stored.Do(ctx, fmt.Sprint("f2be8d8828ee1e275a3b2447-", n), json.RawMessage(`{"item":"lamp"}`))
		must(t, err)
	}
	call := s.run(mcptool.Config{})
	s.want(call("buy", `{"item":"lamp"}`), "71", 0)
	s.want(call("buy", `{"item":"lamp"}`), "72", 0)
	s.want(call("buy", `{"item":"lamp"}`), "1", 1)
}

func TestAnEqualCallAfterAMemoThatMadeOneOrInAnotherHopIsANewCall(t *testing.T) {
	s := newShop(t)
	for _, hop := range []string{"", "", "next"} {
		ctx := s.ledger.Context(semel.NewContext(t.Context(), semel.Identity{Key: "task", Hop: hop}))
		tools, err := mcptool.Open(ctx, s.session, mcptool.Config{Name: "shop"})
		must(t, err)
		buy := func(ctx context.Context) (string, error) {
			return textOf(tools.Call(ctx, "buy", json.RawMessage(`{"item":"lamp"}`))), nil
		}
		inside, err := effect.Memo(ctx, "first", buy)
		must(t, err)
		after, _ := buy(ctx)
		if got, want := inside+" "+after, map[string]string{"": "1 2", "next": "3 4"}[hop]; got != want {
			t.Errorf("hop %q got %s, want %s", hop, got, want)
		}
	}
}
