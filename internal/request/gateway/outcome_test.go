package gateway_test

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/modelcontextprotocol/go-sdk/jsonrpc"
	"github.com/modelcontextprotocol/go-sdk/mcp"
)

func TestAnErrorThatAToolPassesOnAfterItsWriteHoldsTheCall(t *testing.T) {
	onWires(t, twoWires, "", func(t *testing.T, r *rig) {
		var runs atomic.Int64
		mcp.AddTool(r.server, &mcp.Tool{Name: "relay"}, func(_ context.Context, _ *mcp.CallToolRequest, args arguments) (*mcp.CallToolResult, any, error) {
			runs.Add(1)
			return nil, nil, &jsonrpc.Error{Code: map[string]int64{
				"lost": -32000, "late": -32001, "method": -32601, "request": -32600, "parse": -32700, "header": -32020, "version": -32022,
			}[args.What], Message: "from another server"}
		})
		c := r.connect()
		for i, what := range []string{"lost", "late", "method", "request", "parse", "header", "version"} {
			c.keyed(what, "relay", arguments{What: what}).wantProblem(t, "held")
			c.keyed(what, "relay", arguments{What: what}).wantProblem(t, "held")
			c.call("relay", arguments{What: what}).wantProblem(t, "held")
			if runs.Load() != int64(i+1) {
				t.Fatalf("the call %q ran again", what)
			}
		}
	})
}

func TestAnErrorThatEveryRequestGetsIsARefusal(t *testing.T) {
	_, url := scripted(t, func(w http.ResponseWriter, req *http.Request) {
		var request struct{ ID json.RawMessage }
		_ = json.NewDecoder(req.Body).Decode(&request)
		w.WriteHeader(http.StatusBadRequest)
		_, _ = fmt.Fprintf(w, `{"jsonrpc":"2.0","id":%s,"error":{"code":%s,"message":"start anew"}}`, request.ID, req.Header.Get("Code"))
	})
	for _, code := range []string{"-32000", "-32022", "-32000"} {
		if status, body := post(t, url, callBody(1, `{}`), "Code", code); status != http.StatusBadRequest || !strings.Contains(body, "start anew") {
			t.Errorf("error %s became %d %s", code, status, body)
		}
	}
}

func TestASettledCallGetsAnAnswerThatFitsItsOutputSchema(t *testing.T) {
	const config = "tools: {charge: {lookup: {tool: find, arguments: {what: $what}, done: paid}}}"
	onWires(t, oneWire, config, func(t *testing.T, r *rig) {
		type charge struct {
			ID string `json:"id"`
		}
		var runs atomic.Int64
		mcp.AddTool(r.server, &mcp.Tool{Name: "charge"}, func(context.Context, *mcp.CallToolRequest, arguments) (*mcp.CallToolResult, charge, error) {
			runs.Add(1)
			return nil, charge{}, &jsonrpc.Error{Code: -32001, Message: "timed out"}
		})
		mcp.AddTool(r.server, &mcp.Tool{Name: "find"}, func(_ context.Context, _ *mcp.CallToolRequest, args arguments) (*mcp.CallToolResult, any, error) {
			return nil, map[string]string{strings.TrimPrefix(args.What, "lookup "): map[bool]string{true: "paid"}[strings.HasPrefix(args.What, "lookup")]}, nil
		})
		c := r.connect()
		settled := map[string]string{"lookup id": `{"id":"paid"}`, "lookup status": "", `{"id":"ch_1"}`: `{"id":"ch_1"}`, `{"id":7}`: "", `"it went through"`: ""}
		for by, want := range settled {
			params := &mcp.CallToolParams{Name: "charge", Arguments: arguments{What: by}}
			if reference := c.try(t.Context(), params).reference(); !strings.HasPrefix(by, "lookup") {
				r.operate("resolve", reference, "--done", "--output", by, "--yes")
			}
			result, err := c.CallTool(t.Context(), params)
			must(t, err)
			got, _ := json.Marshal(result.StructuredContent)
			switch {
			case want != "" && (result.IsError || string(got) != want):
				t.Errorf("settled by %s: got %s, and an error: %v", by, got, result.IsError)
			case want == "" && (!result.IsError || result.StructuredContent != nil):
				t.Errorf("settled by %s: a client would throw for %s", by, got)
			case want == "":
				if again := c.try(t.Context(), params); !strings.Contains(again.text, "The call succeeded") {
					t.Errorf("settled by %s: a retry got %+v", by, again)
				}
			}
		}
		if int(runs.Load()) != len(settled) {
			t.Errorf("%d calls ran %d times", len(settled), runs.Load())
		}
	})
}

func TestARuleThatNamesNoArgumentOfItsToolIsRefused(t *testing.T) {
	const config = "tools: {write: {policy: replay, arguments: [what, ntoe]}, pay: {key_argument: kye}, idempotent: {key_from: ntoe}}"
	onWires(t, oneWire, config, func(t *testing.T, r *rig) {
		c := r.connect()
		for tool, misspelt := range map[string]string{"write": "ntoe", "pay": "kye", "idempotent": "ntoe"} {
			c.call(tool, arguments{What: "a", Note: "b"}).wantRefusal(t, "not_sent", misspelt, "schema")
		}
		r.wantRuns(0)
	})
}

func TestAnEmptyCursorLeadsToTheNextPage(t *testing.T) {
	t.Parallel()
	r := newRig(t, overHTTP, "")
	r.intercept = func(w http.ResponseWriter, req *http.Request) bool {
		result := `{"tools":[],"content":[],"nextCursor":""}`
		if body, _ := io.ReadAll(req.Body); strings.Contains(string(body), `"cursor":""`) {
			result = `{"tools":[{"name":"write","annotations":{"readOnlyHint":true}}],"nextCursor":""}`
		}
		_, _ = io.WriteString(w, `{"jsonrpc":"2.0","id":1,"result":`+result+`}`)
		return true
	}
	_, url := listen(t, r.env.Environ(), append(r.flags, "--upstream", r.address)...)
	post(t, url, callBody(1, `{}`))
	r.awaitRows(0, `journal_effects`)
}
