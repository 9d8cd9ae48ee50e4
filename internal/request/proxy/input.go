package proxy

import (
	"encoding/hex"

	"github.com/semel/semel/internal/request"
	"github.com/semel/semel/internal/task"
)

// input is what the ledger keeps of a request: enough to recognise it, and none
// of the headers, query or body, where credentials may be.
type input struct {
	Method      string `json:"method"`
	Path        string `json:"path"`
	Fingerprint string `json:"fingerprint"`
	// OfContent says that Fingerprint is that of the request's content. In a call from
	// schema version 1 or 2 it is that of the bytes, with Content beside it if that is another.
	OfContent bool   `json:"of_content,omitempty"`
	Content   string `json:"content,omitempty"`
	// Asker is nil if the call's scope says who asked.
	Asker request.Asker `json:"asker,omitzero"`
}

// inputFields are the members of an input that make two calls the same.
var inputFields = []string{"fingerprint", "asker"}

// fingerprints is what a request is known by.
type fingerprints struct {
	content []byte
	sent    *task.Sent
}

// match reports whether in was recorded for the request.
func (f fingerprints) match(in input) bool {
	stored := task.Stored{Fingerprint: fromHex(in.Fingerprint)}
	if in.Content != "" {
		stored.Content = fromHex(in.Content)
	}
	return !stored.Differs(f.content) || !in.OfContent && stored.HasBytesOf(f.sent)
}

// fromHex never returns nil, which would match any fingerprint.
func fromHex(s string) []byte {
	decoded, _ := hex.AppendDecode([]byte{}, []byte(s)) // What is damaged matches nothing.
	return decoded
}
