package request

import (
	"net/http"
	"slices"
	"strings"
	"testing"
)

func TestEveryHeaderTellsCallersApartButThoseThatVaryBetweenRetries(t *testing.T) {
	differences := func(name, first, second string) []string {
		ask := func(value string) Asker {
			if name == "Host" {
				return AskerOfRequest(&http.Request{Host: value})
			}
			return AskerOfRequest(&http.Request{Header: http.Header{name: {value}}})
		}
		return ask(first).Differences(ask(second))
	}
	for name := range strings.FieldsSeq(`Authorization Cookie X-Auth-Token X-Tenant X-Forwarded-User X-Forwarded-Email X-Forwarded-Host
		X-Forwarded-Client-Cert X-Client-Id X-User-Id X-Session-Id X-Candidate X-Requester-Id Stripe-Account Semel-Scope Host Mcp-Token`) {
		if got := differences(name, "ann", "bob"); !slices.Equal(got, []string{name}) {
			t.Errorf("two values of %s differ in %q", name, got)
		}
	}
	for name := range strings.FieldsSeq(`Traceparent X-B3-Spanid X-Amzn-Trace-Id X-Request-Id X-Correlation-Id X-Stainless-Retry-Count
		X-Envoy-Attempt-Count X-Retry X-Attempt Amz-Sdk-Request Date X-Amz-Date Content-Length Content-Type X-Forwarded-For X-Real-Ip Via`) {
		if got := differences(name, "1", "2"); len(got) > 0 {
			t.Errorf("a retry with another %s is another caller", name)
		}
	}
	for _, c := range []struct {
		name, first, second string
		differ              bool
	}{
		{"Host", "shop.example:8081", "SHOP.example:8082", false},
		{"Host", "127.0.0.1:8081", "[::1]:8082", false},
		{"Forwarded", "for=10.0.0.1;host=ann.example", `for=10.0.0.2;host="ann.example"`, false},
		{"Forwarded", "for=10.0.0.1;host=ann.example", "for=10.0.0.1;host=bob.example", true},
	} {
		if got := differences(c.name, c.first, c.second); len(got) > 0 != c.differ {
			t.Errorf("%+v differ in %q", c, got)
		}
	}
}

func TestEveryVariableTellsCallersApartButTheTerminal(t *testing.T) {
	first := AskerOfEnviron([]string{"MEMORY_FILE_PATH=/a", "HOME=/home/ann", "TMUX_PANE=%1", "EMPTY="})
	second := AskerOfEnviron([]string{"MEMORY_FILE_PATH=/b", "HOME=/home/ann", "TMUX_PANE=%2", "SHLVL=2", "TOKEN=t"})
	if got := ListNames(first.Differences(second)); got != "EMPTY, MEMORY_FILE_PATH, TOKEN" {
		t.Errorf("they differ in %s", got)
	}
}
