package main

import (
	"io"
	"strings"
	"testing"

	"github.com/semel/semel/internal/testing/testenv"
)

func TestProxyRefusesBadFlags(t *testing.T) {
	t.Parallel()
	database := testenv.Database(t)
	for flags, want := range map[string]string{
		"":                     `"upstream" not set`,
		"--upstream localhost": "http or https URL",
		"--upstream http://127.0.0.1 --retention 1h":                 "the least is 24h",
		"--upstream http://127.0.0.1 --retry-status 200":             "400 to 599",
		"--upstream http://127.0.0.1 --timeout -1s":                  "negative",
		"--upstream http://127.0.0.1 --max-response-bytes 1":         "1024 to 4194304",
		"--upstream http://127.0.0.1 --max-bytes-in-flight 1":        "the least is 67108864",
		"--upstream http://127.0.0.1 --trust-scope --scope-header A": "none of the others",
	} {
		var stderr strings.Builder
		args := append([]string{"proxy", "--database-url", database, "--listen", "127.0.0.1:0"}, strings.Fields(flags)...)
		if status := run(t.Context(), args, nil, io.Discard, &stderr); status != exitUsage || !strings.Contains(stderr.String(), want) {
			t.Errorf("%q: got status %d and %q, want %q", flags, status, stderr.String(), want)
		}
	}
}

func TestProxyListensOnLoopback(t *testing.T) {
	if addr := proxyCommand(new(servers)).Flag("listen").DefValue; !strings.HasPrefix(addr, "127.0.0.1:") {
		t.Errorf("the default address is %s", addr)
	}
}
