//go:build deployment

package release_test

import (
	"context"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"sync"
	"testing"

	"github.com/modelcontextprotocol/go-sdk/mcp"
)

// provider is all that lies outside Semel: it takes the effects and memos, and is the
// upstream of the proxy and of the gateway. It does not deduplicate. Unlike the demo's
// provider it takes a body in any encoding, and can leave a tool's call unanswered.
//
// POST /WHAT/KEY, or the tool "do" with those two arguments, adds the fact "call WHAT KEY",
// and answers "WHAT#1" the first time. It does the work and gives no answer if WHAT is
// "lost", when it fails, or "slow", when it waits for its caller to leave.
type provider struct {
	url string

	mu    sync.Mutex
	calls facts
}

type toolArguments struct {
	What string `json:"what"`
	Key  string `json:"key"`
}

func startProvider(t testing.TB) *provider {
	p := &provider{calls: facts{}}
	mux := http.NewServeMux()
	mux.HandleFunc("POST /{what}/{key}", func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		what := r.PathValue("what")
		answer := p.do(what, r.PathValue("key"))
		switch what {
		case "lost":
			w.WriteHeader(http.StatusInternalServerError)
		case "slow":
			<-r.Context().Done()
		default:
			_, _ = fmt.Fprint(w, answer)
		}
	})
	mux.HandleFunc("/mcp", p.serveTool)
	server := httptest.NewServer(mux)
	t.Cleanup(server.Close)
	p.url = server.URL
	return p
}

func (p *provider) serveTool(w http.ResponseWriter, r *http.Request) {
	lost, reply := false, httptest.NewRecorder()
	server := mcp.NewServer(&mcp.Implementation{Name: "provider"}, nil)
	mcp.AddTool(server, &mcp.Tool{Name: "do"}, func(_ context.Context, _ *mcp.CallToolRequest, in toolArguments) (*mcp.CallToolResult, any, error) {
		lost = in.What == "lost"
		return &mcp.CallToolResult{Content: []mcp.Content{&mcp.TextContent{Text: p.do(in.What, in.Key)}}}, nil, nil
	})
	mcp.NewStreamableHTTPHandler(func(*http.Request) *mcp.Server { return server },
		&mcp.StreamableHTTPOptions{Stateless: true, JSONResponse: true}).ServeHTTP(reply, r)
	if lost {
		w.WriteHeader(http.StatusInternalServerError)
		return
	}
	maps.Copy(w.Header(), reply.Header())
	w.WriteHeader(reply.Code)
	_, _ = reply.Body.WriteTo(w)
}

func (p *provider) do(what, key string) (answer string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	fact := "call " + what + " " + key
	p.calls[fact]++
	return fmt.Sprint(what, "#", p.calls[fact])
}

func (p *provider) facts() facts {
	p.mu.Lock()
	defer p.mu.Unlock()
	return maps.Clone(p.calls)
}
