package mcptool_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/modelcontextprotocol/go-sdk/jsonrpc"
	"github.com/modelcontextprotocol/go-sdk/mcp"
	"golang.org/x/sync/errgroup"

	"github.com/semel/semel"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/mcptool"
)

func TestMain(m *testing.M) { testenv.Main(m) }

type order struct {
	Item string `json:"item"`
	Key  string `json:"key,omitempty"`
}

// shop is a server behind the middleware, and a client's session with it.
type shop struct {
	*testenv.Env
	t       *testing.T
	server  *mcp.Server
	web     *httptest.Server
	session *mcp.ClientSession
	ledger  *effect.Ledger
	runs    atomic.Int64
	// signedOut makes the server's Scope fail.
	signedOut atomic.Bool
	// refusal, if set, answers the next call in the server's place.
	refusal atomic.Pointer[http.HandlerFunc]
	// during runs in the tool, after its insert.
	during atomic.Pointer[func() error]
}

func newShop(t *testing.T) *shop {
	t.Parallel()
	s := &shop{Env: testenv.NewMigrated(t), t: t, server: mcp.NewServer(&mcp.Implementation{Name: "shop"}, nil)}
	s.Exec(`CREATE TABLE orders (item text, key text)`)
	once, err := mcptool.Middleware(mcptool.ServerConfig{
		Pool: s.Pool, Name: "shop", ReadOnly: []string{"count"}, Logger: testenv.Logger(t),
		Scope: func(_ context.Context, req *mcp.CallToolRequest) (string, error) {
			if s.signedOut.Load() {
				return "", errors.New("signed out")
			}
			tenant, _ := req.Params.Meta["tenant"].(string)
			return tenant, nil
		},
	})
	must(t, err)
	s.server.AddReceivingMiddleware(once)
	mcp.AddTool(s.server, &mcp.Tool{Name: "buy"}, s.buy)
	s.addCount(true)

	handler := mcp.NewStreamableHTTPHandler(func(*http.Request) *mcp.Server { return s.server }, &mcp.StreamableHTTPOptions{Stateless: true})
	s.web = httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Mcp-Method") == "tools/call" {
			if refusal := s.refusal.Swap(nil); refusal != nil {
				(*refusal)(w, r)
				return
			}
		}
		handler.ServeHTTP(w, r)
	}))
	t.Cleanup(s.web.Close)
	s.connect()
	s.ledger, err = effect.NewLedger(effect.Config{Pool: s.Pool, Name: "agent", Logger: testenv.Logger(t)})
	must(t, err)
	return s
}

func (s *shop) connect() {
	client := mcp.NewClient(&mcp.Implementation{Name: "agent"}, &mcp.ClientOptions{
		ElicitationHandler: func(context.Context, *mcp.ElicitRequest) (*mcp.ElicitResult, error) {
			return &mcp.ElicitResult{Action: "accept"}, nil
		},
	})
	session, err := client.Connect(s.t.Context(), &mcp.StreamableClientTransport{Endpoint: s.web.URL, HTTPClient: s.web.Client()}, nil)
	must(s.t, err)
	s.session = session
	s.t.Cleanup(func() { _ = session.Close() })
}

func (s *shop) addCount(readOnly bool) {
	mcp.AddTool(s.server, &mcp.Tool{Name: "count", Annotations: &mcp.ToolAnnotations{ReadOnlyHint: readOnly}},
		func(context.Context, *mcp.CallToolRequest, struct{}) (*mcp.CallToolResult, any, error) {
			return saying(s.Count(`SELECT count(*) FROM orders`)), nil, nil
		})
}

func (s *shop) buy(ctx context.Context, req *mcp.CallToolRequest, o order) (*mcp.CallToolResult, any, error) {
	run := s.runs.Add(1)
	tx, err := mcptool.Tx(ctx)
	if err == nil {
		_, err = tx.Exec(ctx, `INSERT INTO orders VALUES ($1, $2)`, o.Item, o.Key)
	}
	if during := s.during.Swap(nil); during != nil {
		err = (*during)()
	}
	if o.Item == "piano" && req.Params.InputResponses == nil {
		question := &mcp.ElicitParams{Message: "Sure?", RequestedSchema: json.RawMessage(`{"type":"object","properties":{}}`)}
		return &mcp.CallToolResult{InputRequests: mcp.InputRequestMap{"sure": question}}, nil, err
	}
	return saying(int(run)), nil, err
}

func (s *shop) next(during func() error) { s.during.Store(&during) }

func saying(n int) *mcp.CallToolResult {
	return &mcp.CallToolResult{Content: []mcp.Content{&mcp.TextContent{Text: fmt.Sprint(n)}}}
}

func textOf(result *mcp.CallToolResult, err error) string {
	if err != nil {
		return "error: " + err.Error()
	}
	return result.Content[0].(*mcp.TextContent).Text
}

func (s *shop) call(meta mcp.Meta, item string) string {
	return textOf(s.session.CallTool(s.t.Context(), &mcp.CallToolParams{Meta: meta, Name: "buy", Arguments: order{Item: item}}))
}

func key(k string) mcp.Meta { return mcp.Meta{"semel/idempotency-key": k} }

func (s *shop) want(got, want string, orders int) {
	s.t.Helper()
	if n := s.Count(`SELECT count(*) FROM orders`); !strings.Contains(got, want) || n != orders {
		s.t.Fatalf("got %q and %d orders, want %q and %d", got, n, want, orders)
	}
}

// run begins one run of the task, and returns a way to call tools in it.
func (s *shop) run(cfg mcptool.Config) func(tool, arguments string) string {
	cfg.Name = "shop"
	ctx := s.ledger.Context(semel.WithKey(s.t.Context(), "task"))
	tools, err := mcptool.Open(ctx, s.session, cfg)
	must(s.t, err)
	return func(tool, arguments string) string { return textOf(tools.Call(ctx, tool, json.RawMessage(arguments))) }
}

var must = testenv.Must

func TestAKeyRunsOnceWithItsTransaction(t *testing.T) {
	s := newShop(t)
	var twins errgroup.Group
	for range 10 {
		twins.Go(func() error {
			if got := s.call(key("k"), "lamp"); got != "1" {
				return errors.New(got)
			}
			return nil
		})
	}
	must(t, twins.Wait())
	s.want(s.call(key("k"), "desk"), "different request", 1)
	s.want(s.call(mcp.Meta{"io.modelcontextprotocol/idempotencyKey": "k"}, "lamp"), "1", 1)
	s.want(s.call(mcp.Meta{"semel/idempotency-key": "k", "tenant": "other"}, "lamp"), "2", 2)
	s.want(s.call(mcp.Meta{"semel/idempotency-key": 7}, "lamp"), "not a string", 2)
	s.want(s.call(nil, "lamp"), "3", 3)
	s.want(s.call(nil, "lamp"), "4", 4)
}

func TestOnlyAFinalResultIsStored(t *testing.T) {
	s := newShop(t)
	s.next(func() error { return errors.New("sold out") })
	s.want(s.call(key("a"), "lamp"), "sold out", 0)
	s.want(s.call(key("a"), "lamp"), "sold out", 0)

	s.next(func() error { return semel.Definite(errors.New("busy")) })
	s.want(s.call(key("b"), "lamp"), "busy", 0)
	s.want(s.call(key("b"), "lamp"), "3", 1)

	s.want(s.call(key("c"), "piano"), "5", 2)
	s.want(s.call(key("c"), "piano"), "5", 2)
}

func TestARerunReplaysEveryCall(t *testing.T) {
	s := newShop(t)
	for range 2 {
		call := s.run(mcptool.Config{})
		transcript := []string{call("count", ``), call("buy", `{"item":"a"}`), call("count", `{}`), call("buy", `{"item": "a"}`)}
		var parallel errgroup.Group
		for i := range 20 {
			parallel.Go(func() error {
				if got := call("buy", fmt.Sprintf(`{"item":"%d"}`, i%10)); strings.HasPrefix(got, "error") {
					return errors.New(got)
				}
				return nil
			})
		}
		must(t, parallel.Wait())
		s.want(strings.Join(transcript, " "), "0 1 1 2", 22)
		s.addCount(false) // The task keeps the list that it first saw.
	}
}

func TestMistakesAndRefusalsAreResults(t *testing.T) {
	s := newShop(t)
	s.next(func() error { return &jsonrpc.Error{Code: jsonrpc.CodeInvalidParams, Message: "no such shelf"} })
	for range 2 {
		call := s.run(mcptool.Config{})
		got := []string{call("sell", `{}`), call("buy", `{"item":`), call("buy", `{"item":"a"}`), call("buy", `{"item":"a"}`)}
		if all := strings.Join(got, " "); strings.Contains(all, "error") {
			t.Fatal(all)
		}
		s.want(got[2], "no such shelf", 1)
	}
	ctx := s.ledger.Context(semel.WithKey(t.Context(), "task"))
	if _, err := mcptool.Open(ctx, s.session, mcptool.Config{Name: "shop", ReadOnly: []string{"cuont"}}); err == nil {
		t.Error("a misspelt tool was accepted")
	}
}

func TestABrokenCallIsHeldOrSentAgainUnderItsReference(t *testing.T) {
	s := newShop(t)
	cfg := mcptool.Config{KeyArguments: map[string]string{"buy": "key"}}
	s.next(func() error { s.web.CloseClientConnections(); return nil })
	if got := s.run(cfg)("buy", `{"item":"a","key":"the model's"}`); !strings.Contains(got, "outcome unknown") {
		t.Fatal(got)
	}
	testenv.Eventually(t, "the tool commits", func() bool { return s.Count(`SELECT count(*) FROM orders`) == 1 })
	s.connect()
	s.want(s.run(cfg)("buy", `{"item":"a","key":"another"}`), "outcome unknown", 1)

	cfg.Effects = map[string]mcptool.Effect{"buy": {KeyWindow: time.Hour}}
	if got := s.run(cfg)("buy", `{"item":"a"}`); got != "1" {
		t.Fatal(got)
	}
	if s.Count(`SELECT count(*) FROM orders o JOIN semel.journal_effects e ON e.id::text = o.key`) != 1 || s.runs.Load() != 1 {
		t.Errorf("the tool ran %d times, or its key is not the reference", s.runs.Load())
	}
}

func TestAResendFromAnUnknownCallerSettlesNothing(t *testing.T) {
	s := newShop(t)
	s.next(func() error { s.web.CloseClientConnections(); return nil })
	s.run(mcptool.Config{})("buy", `{"item":"a"}`)
	testenv.Eventually(t, "the tool commits", func() bool { return s.Count(`SELECT count(*) FROM orders`) == 1 })
	s.connect()

	cfg := mcptool.Config{Effects: map[string]mcptool.Effect{"buy": {KeyWindow: time.Hour}}}
	s.signedOut.Store(true)
	s.want(s.run(cfg)("buy", `{"item":"a"}`), "outcome unknown", 1)
	s.signedOut.Store(false)
	if got := s.run(cfg)("buy", `{"item":"a"}`); got != "1" || s.runs.Load() != 1 {
		t.Fatalf("got %q after %d runs of the tool", got, s.runs.Load())
	}
}
