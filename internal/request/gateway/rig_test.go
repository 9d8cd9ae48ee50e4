package gateway_test

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/semel/semel/internal/dev/process"
	"github.com/semel/semel/internal/request/mcpmeta"
	"github.com/semel/semel/internal/testing/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

const (
	current  = "2026-07-28"
	previous = "2025-11-25"
)

// wire is a transport and a revision of the protocol.
type wire struct{ transport, revision string }

var (
	overStdio = wire{"stdio", previous}
	overHTTP  = wire{"http", current}
	allWires  = []wire{overStdio, {"stdio", current}, {"http", previous}, overHTTP}
)

func onWires(t *testing.T, wires []wire, config string, test func(*testing.T, *rig)) {
	t.Parallel()
	for _, w := range wires {
		t.Run(w.transport+"/"+w.revision, func(t *testing.T) {
			t.Parallel()
			test(t, newRig(t, w, config))
		})
	}
}

// rig is a real gateway program between the SDK's client and the SDK's server.
type rig struct {
	wire
	t        testing.TB
	env      *testenv.Env
	database string
	flags    []string
	server   *mcp.Server
	address  string
	// breakUpstream cuts every connection to the server.
	breakUpstream func()
	// intercept, if set, may answer a request to the HTTP server in its place.
	intercept func(http.ResponseWriter, *http.Request) bool
	// script, if set, talks to the client over stdio in the server's place.
	script func(net.Conn)

	mu   sync.Mutex
	runs []arguments
	// open is closed to let the calls with Wait set go on.
	open      chan struct{}
	cancelled int
	// starting, if set, holds up a server for stdio until it is closed.
	starting chan struct{}
}

type arguments struct {
	What string `json:"what,omitempty"`
	Note string `json:"note,omitempty"`
	Key  string `json:"key,omitempty"`
	Wait bool   `json:"wait,omitempty"`
	Fail bool   `json:"fail,omitempty"`
}

func newRig(t testing.TB, w wire, config string) *rig {
	env := testenv.New(t)
	r := &rig{wire: w, t: t, env: env, database: env.DatabaseURL, open: make(chan struct{}), flags: []string{"mcp", "--lease", "2s"}}
	if config != "" {
		r.flags = append(r.flags, configured(t, config)...)
	}
	r.server = mcp.NewServer(&mcp.Implementation{Name: "upstream", Version: "1"}, &mcp.ServerOptions{PageSize: 2})
	r.addTool("write", nil)
	r.addTool("pay", nil)
	r.addTool("zread", &mcp.ToolAnnotations{ReadOnlyHint: true}) // On the list's second page.
	r.addTool("idempotent", &mcp.ToolAnnotations{IdempotentHint: true, DestructiveHint: new(false)})
	if w.transport == "http" {
		r.serveHTTP()
	} else {
		r.serveBridges()
	}
	t.Cleanup(r.release)
	return r
}

// configured returns the flags that give a gateway this configuration.
func configured(t testing.TB, config string) []string {
	file := filepath.Join(t.TempDir(), "tools.yaml")
	must(t, os.WriteFile(file, []byte(config), 0o600))
	return []string{"--config", file}
}

func (r *rig) addTool(name string, hints *mcp.ToolAnnotations) {
	schema := json.RawMessage(`{"type":"object","properties":{"key":{"type":"string","x-mcp-header":"Key"},"what":{},"note":{}}}`)
	r.server.AddTool(&mcp.Tool{Name: name, Annotations: hints, InputSchema: schema},
		func(ctx context.Context, req *mcp.CallToolRequest) (*mcp.CallToolResult, error) {
			var args arguments
			if err := json.Unmarshal(req.Params.Arguments, &args); err != nil {
				return nil, err
			}
			r.mu.Lock()
			r.runs = append(r.runs, args)
			n, open := len(r.runs), r.open
			r.mu.Unlock()
			if args.Wait {
				select {
				case <-open:
				case <-ctx.Done():
					r.mu.Lock()
					r.cancelled++
					r.mu.Unlock()
					return nil, ctx.Err()
				}
			}
			result := saying(fmt.Sprint("run ", n))
			result.IsError = args.Fail
			return result, nil
		})
}

func saying(text string) *mcp.CallToolResult {
	return &mcp.CallToolResult{Content: []mcp.Content{&mcp.TextContent{Text: text}}}
}

func (r *rig) serveHTTP() {
	handler := mcp.NewStreamableHTTPHandler(func(*http.Request) *mcp.Server { return r.server },
		&mcp.StreamableHTTPOptions{Stateless: r.revision == current, PropagateRequestCancellation: true})
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		r.mu.Lock()
		intercept := r.intercept
		r.mu.Unlock()
		if intercept == nil || !intercept(w, req) {
			handler.ServeHTTP(w, req)
		}
	}))
	r.address, r.breakUpstream = server.URL+"/mcp", server.CloseClientConnections
	r.t.Cleanup(func() {
		for session := range r.server.Sessions() {
			_ = session.Close()
		}
		server.Close()
	})
}

func (r *rig) serveBridges() {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(r.t, err)
	var conns []net.Conn
	r.address, r.breakUpstream = listener.Addr().String(), func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		for _, conn := range conns {
			_ = conn.Close()
		}
	}
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			r.mu.Lock()
			conns = append(conns, conn)
			starting, script := r.starting, r.script
			r.mu.Unlock()
			if starting != nil {
				<-starting
			}
			if script != nil {
				go script(conn)
				continue
			}
			_, _ = r.server.Connect(context.Background(), &mcp.IOTransport{Reader: conn, Writer: conn}, nil)
		}
	}()
	r.t.Cleanup(func() { _ = listener.Close(); r.breakUpstream() })
}

func (r *rig) release() {
	select {
	case <-r.open:
	default:
		close(r.open)
	}
}

func (r *rig) ran() []arguments {
	r.mu.Lock()
	defer r.mu.Unlock()
	return append([]arguments{}, r.runs...)
}

func (r *rig) wantRuns(n int) {
	r.t.Helper()
	if got := r.ran(); len(got) != n {
		r.t.Fatalf("the tool ran %d times, want %d: %+v", len(got), n, got)
	}
}

func (r *rig) awaitRuns(n int) {
	r.t.Helper()
	testenv.Eventually(r.t, "the call reaches the tool", func() bool { return len(r.ran()) >= n })
}

// awaitRows waits until a table of Semel's has n rows that meet a condition.
func (r *rig) awaitRows(n int, from string) {
	r.t.Helper()
	testenv.Eventually(r.t, fmt.Sprint(n, " rows in ", from), func() bool { return r.env.Count(`SELECT count(*) FROM semel.`+from) == n })
}

func semelProgram(t testing.TB) string { return testenv.Build(t, "../../../cmd/semel") }

// operate runs an operator's command, and returns its output.
func (r *rig) operate(args ...string) string {
	r.t.Helper()
	p := testenv.Start(r.t, process.Options{Path: semelProgram(r.t), Args: args, Env: r.env.Environ()})
	if status := testenv.Wait(r.t, p); status != 0 {
		r.t.Fatalf("semel %v: exit status %d\n%s", args, status, p.Output())
	}
	return p.Stdout()
}

// client is a session with a gateway of its own.
type client struct {
	*mcp.ClientSession
	r    *rig
	url  string
	kill func()
	// log is what a gateway for HTTP has written so far.
	log func() string
}

// identity is who a client is. The zero value has no credentials.
type identity struct {
	token, dir string
	// flags are added to the rig's.
	flags   []string
	options *mcp.ClientOptions
}

func (r *rig) connect() *client { return r.connectAs(identity{}) }

func (r *rig) connectAs(who identity) *client {
	r.t.Helper()
	c, environ := &client{r: r}, []string{"DATABASE_URL=" + r.database, testenv.RaceOptions}
	var transport mcp.Transport
	if r.transport == "http" {
		var gateway *process.Process
		gateway, c.url = listen(r.t, environ, slices.Concat(r.flags, who.flags, []string{"--upstream", r.address})...)
		c.kill, c.log = gateway.Kill, gateway.Stderr
		transport = &mcp.StreamableClientTransport{Endpoint: c.url + "/any/path", DisableStandaloneSSE: true, HTTPClient: &http.Client{Transport: bearer(who.token)}}
	} else {
		cmd := exec.Command(semelProgram(r.t), slices.Concat(r.flags, who.flags, []string{"--", testenv.Build(r.t, "./testdata/bridge"), r.address})...)
		cmd.Env, cmd.Dir = append(environ, "SHOP_API_TOKEN="+who.token), who.dir
		c.kill = func() { _ = cmd.Process.Kill() }
		transport = &mcp.CommandTransport{Command: cmd}
	}
	var err error
	c.ClientSession, err = mcp.NewClient(&mcp.Implementation{Name: "client", Version: "1"}, who.options).
		Connect(r.t.Context(), transport, &mcp.ClientSessionOptions{ProtocolVersion: r.revision})
	must(r.t, err)
	r.t.Cleanup(func() { c.kill(); _ = c.Close() })
	if got := c.InitializeResult().ProtocolVersion; got != r.revision {
		r.t.Fatalf("the session speaks %s", got)
	}
	return c
}

// listen starts a gateway for HTTP, and returns its URL.
func listen(t testing.TB, environ []string, args ...string) (gateway *process.Process, url string) {
	gateway = testenv.Start(t, process.Options{Path: semelProgram(t), Env: environ, Args: append(args, "--listen", "127.0.0.1:0")})
	testenv.Eventually(t, "the gateway listens", func() bool {
		_, said, _ := strings.Cut(gateway.Stderr(), "Listening on")
		url = regexp.MustCompile(`http://127.0.0.1:\d+`).FindString(said)
		return url != ""
	})
	return gateway, url
}

type bearer string

func (b bearer) RoundTrip(req *http.Request) (*http.Response, error) {
	req = req.Clone(req.Context())
	req.Close = true
	if b != "" {
		req.Header.Set("Authorization", "Bearer "+string(b))
	}
	return http.DefaultTransport.RoundTrip(req)
}

// answer is a result, or a protocol error, in a form that is easy to compare.
type answer struct {
	text, problem     string
	replayed, isError bool
}

func (c *client) try(ctx context.Context, params *mcp.CallToolParams) (a answer) {
	ctx, cancel := context.WithTimeout(ctx, testenv.Timeout)
	defer cancel()
	result, err := c.CallTool(ctx, params)
	if err != nil {
		return answer{text: err.Error(), problem: "protocol"}
	}
	var texts []string
	for _, content := range result.Content {
		texts = append(texts, content.(*mcp.TextContent).Text)
	}
	a.text, a.isError = strings.Join(texts, " | "), result.IsError
	a.problem, _ = result.Meta[mcpmeta.Problem].(string)
	a.replayed, _ = result.Meta[mcpmeta.Replayed].(bool)
	return a
}

func (c *client) call(tool string, args arguments) answer {
	return c.try(c.r.t.Context(), &mcp.CallToolParams{Name: tool, Arguments: args})
}

func (c *client) keyed(key, tool string, args arguments) answer {
	return c.try(c.r.t.Context(), &mcp.CallToolParams{Name: tool, Arguments: args, Meta: mcp.Meta{mcpmeta.Key: key}})
}

// begin makes a call in the background. giveUp stops waiting for it, as a client that times out does.
func (c *client) begin(tool string, args arguments) (answered <-chan answer, giveUp func()) {
	ctx, cancel := context.WithCancel(c.r.t.Context())
	result := make(chan answer, 1)
	go func() { result <- c.try(ctx, &mcp.CallToolParams{Name: tool, Arguments: args}) }()
	return result, cancel
}

// lose makes a call whose client gives up, and which then ends.
func (c *client) lose(tool string, args arguments) {
	c.r.t.Helper()
	before := len(c.r.ran())
	_, giveUp := c.begin(tool, args)
	c.r.awaitRuns(before + 1)
	giveUp()
	c.r.awaitRows(1, `gateway_requests WHERE state = 'left'`)
	c.r.release()
	c.r.awaitRows(0, `journal_effects WHERE state = 'calling'`)
}

// strand makes a call whose upstream breaks, and returns its reference.
func (c *client) strand(tool string, args arguments) string {
	c.r.t.Helper()
	before := len(c.r.ran())
	answered, _ := c.begin(tool, args)
	c.r.awaitRuns(before + 1)
	c.r.breakUpstream()
	got := <-answered
	got.wantProblem(c.r.t, "held")
	c.r.release()
	return got.reference()
}

func (a answer) reference() string { return regexp.MustCompile(`[0-9a-f-]{36}`).FindString(a.text) }

func (a answer) wantFresh(t *testing.T, text string) {
	t.Helper()
	if a != (answer{text: text}) {
		t.Fatalf("got %+v, want the tool's own %q", a, text)
	}
}

func (a answer) wantShared(t *testing.T, text string) {
	t.Helper()
	if a != (answer{text: text, replayed: true}) {
		t.Fatalf("got %+v, want the earlier %q", a, text)
	}
}

func (a answer) wantReplay(t *testing.T, text string) {
	t.Helper()
	if !a.replayed || a.isError || !strings.Contains(a.text, text) || !strings.Contains(a.text, " | This is a replay") {
		t.Fatalf("got %+v, want an announced replay of %q", a, text)
	}
}

func (a answer) wantProblem(t testing.TB, code string) {
	t.Helper()
	if a.problem != code || !a.isError {
		t.Fatalf("got %+v, want the problem %s", a, code)
	}
}

// post sends one body, and returns the response's status and body.
func post(t *testing.T, url, body string, header ...string) (int, string) {
	t.Helper()
	req, err := http.NewRequestWithContext(t.Context(), http.MethodPost, url, strings.NewReader(body))
	must(t, err)
	req.Header = http.Header{"Content-Type": {"application/json"}, "Accept": {"application/json, text/event-stream"}}
	for i := 0; i < len(header); i += 2 {
		req.Header.Set(header[i], header[i+1])
	}
	if host := req.Header.Get("Host"); host != "" {
		req.Host = host
	}
	resp, err := bearer("").RoundTrip(req)
	must(t, err)
	defer resp.Body.Close()
	data, err := io.ReadAll(resp.Body)
	must(t, err)
	return resp.StatusCode, string(data)
}

var must = testenv.Must
