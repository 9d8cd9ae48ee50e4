package gateway_test

import (
	"io"
	"net/http"
	"regexp"
	"strings"
	"testing"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/semel/semel/internal/testing/testenv"
)

func scrape(t *testing.T, url string) string {
	req, err := http.NewRequestWithContext(t.Context(), http.MethodGet, url, nil)
	must(t, err)
	resp, err := bearer("").RoundTrip(req)
	must(t, err)
	defer resp.Body.Close()
	page, err := io.ReadAll(resp.Body)
	must(t, err)
	return string(page)
}

func TestMetricsSayWhatBecameOfEachRequest(t *testing.T) {
	t.Parallel()
	r := newRig(t, overHTTP, "")
	r.flags = append(r.flags, "--metrics", "127.0.0.1:0")
	c := r.connect()
	url := regexp.MustCompile(`http://\S+/metrics`).FindString(c.log())

	c.strand("write", slow)
	c.call("write", slow).wantProblem(t, "held")
	c.call("zread", arguments{})
	c.keyed("secret-key", "write", arguments{What: "b"})
	c.keyed("secret-key", "write", arguments{What: "b"})
	c.keyed("secret-key", "write", arguments{What: "c"})
	c.try(t.Context(), &mcp.CallToolParams{Name: "write", Arguments: []int{1}})

	for _, sample := range []string{
		`semel_mcp_requests_total{.*"sent"} 2`, `semel_mcp_requests_total{.*"unknown"} 1`, `semel_mcp_requests_total{.*"read"} 1`,
		`semel_mcp_requests_total{.*"shared"} 1`, `semel_mcp_requests_total{.*"conflict"} 1`, `semel_mcp_requests_total{.*"invalid"} 1`,
		`semel_effect_calls_total{.*"done"} 1`, `semel_effect_calls_total{.*"unknown"} 1`, `semel_effect_unknown{.*} 1`,
	} {
		line := regexp.MustCompile(`(?m)^` + sample + `$`)
		testenv.Eventually(t, sample, func() bool { return line.MatchString(scrape(t, url)) })
	}
	if page := scrape(t, url); strings.Contains(page, "secret-key") || strings.Contains(page, "zread") {
		t.Errorf("a label has what a client chose:\n%s", page)
	}
}
