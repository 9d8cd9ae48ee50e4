package gateway_test

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/semel/semel/internal/dev/process"
	"github.com/semel/semel/internal/testing/testenv"
)

func TestStandardOutputHasOnlyProtocol(t *testing.T) {
	t.Parallel()
	r := newRig(t, overStdio, "tools: {write: {policy: write}}")
	const call = `{"jsonrpc":"2.0","id":"last","method":"tools/call","params":{"name":"write","arguments":{},"_meta":` +
		`{"io.modelcontextprotocol/protocolVersion":"2026-07-28","io.modelcontextprotocol/clientCapabilities":{}}}}`
	gateway := testenv.Start(t, process.Options{
		Path: semelProgram(t), Args: append(r.flags, "--", testenv.Build(t, "./testdata/bridge"), r.address), Env: r.env.Environ(),
		Stdin: strings.NewReader("\ufeff\r\nnot JSON\r\n" + strings.Repeat("x", 32<<20+1) + "\n" + call),
	})
	if status := testenv.Wait(t, gateway); status != 0 {
		t.Errorf("exit status %d", status)
	}
	for line := range strings.Lines(gateway.Stdout()) {
		if !json.Valid([]byte(line)) {
			t.Errorf("%q is not protocol", line)
		}
	}
	for _, want := range []string{"not a JSON-RPC object", "over the limit", "run 1"} {
		if !strings.Contains(gateway.Stdout(), want) {
			t.Errorf("the output lacks %q", want)
		}
	}
	if !strings.Contains(gateway.Stderr(), "a log line") {
		t.Error("the server's log is lost")
	}
}

func TestAGatewayThatCannotWorkSaysWhy(t *testing.T) {
	t.Parallel()
	environ := testenv.New(t).Environ()
	for want, args := range map[string][]string{
		"give either":        {},
		"needs --upstream":   {"--listen", "127.0.0.1:0", "--", "server"},
		"http or https URL":  {"--upstream", "localhost"},
		"missing.yaml":       {"--config", "missing.yaml", "--", "server"},
		"with --metrics":     {"--metrics", "127.0.0.1:no-port", "--", "server"},
		"start the server: ": {"--", "./no-such-server"},
	} {
		gateway := testenv.Start(t, process.Options{Path: semelProgram(t), Args: append([]string{"mcp"}, args...), Env: environ})
		if testenv.Wait(t, gateway) == 0 || gateway.Stdout() != "" || !strings.Contains(gateway.Stderr(), want) {
			t.Errorf("%v: got %q, want %q", args, gateway.Output(), want)
		}
	}
}
