package main

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"regexp"
	"strings"

	"github.com/semel/semel"
)

// ownKey is replaced in each client's bytes, so that no two calls are equal.
var ownKey = []byte(semel.NewKey())

func toolCall(tool string, key []byte, size int) []byte {
	return fmt.Appendf(nil, `{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":%q,"arguments":{"key":"%s","text":"%s"}}}`,
		tool, key, strings.Repeat("x", size))
}

func calling(clients int, tool string, size int) crowd {
	body := toolCall(tool, ownKey, size)
	c := posting(clients, "", len(body), body)
	c.deaf = tool != "write"
	return c
}

func gatewayLoads() []load {
	huge, large, stalled := calling(20, "write", 30<<20), calling(20, "write", 8_000_000), posting(2000, "", 1_000_000, make([]byte, 900_000))
	reads, writes := calling(20, "read_much", 0), calling(20, "write_much", 0)
	return []load{
		{"Gateway: 20 writes of 30 MiB", []crowd{huge}},
		{"Gateway: 20 writes of 8 MB", []crowd{large}},
		{"Gateway: 2,000 clients that stall after 900 KB", []crowd{stalled}},
		{"Gateway: 20 reads and 20 writes whose answers of 30 MiB are not read", []crowd{reads, writes}},
		{"Gateway: all of these at once", []crowd{huge, large, reads, writes, stalled}},
	}
}

var requestID = regexp.MustCompile(`"id":\d+`)

// tools is an MCP server whose tools do nothing. Those named "much" have a large answer.
func tools() http.HandlerFunc {
	much, _ := json.Marshal(map[string]string{"text": strings.Repeat("x", 30<<20)}) // Strings always encode.
	return func(w http.ResponseWriter, r *http.Request) {
		start, _ := io.ReadAll(io.LimitReader(r.Body, 200))
		_, _ = io.Copy(io.Discard, r.Body)
		result := []byte(`{"content":[],"tools":[{"name":"read_much","annotations":{"readOnlyHint":true}}]}`)
		if bytes.Contains(start, []byte("_much")) {
			result = much
		}
		_, _ = fmt.Fprintf(w, `{"jsonrpc":"2.0",%s,"result":`, requestID.Find(start))
		_, _ = w.Write(result)
		_, _ = io.WriteString(w, "}")
	}
}
