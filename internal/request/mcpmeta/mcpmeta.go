// Package mcpmeta is what the MCP gateway and package mcptool agree on: where a
// key travels, when two calls are equal, and which errors prove that a tool did
// not run.
package mcpmeta

import (
	"bytes"
	"encoding/json"
	"fmt"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/canon"
)

// Members of _meta.
const (
	// Key, in a call, is its idempotency key.
	Key = "semel/idempotency-key"
	// Replayed, in a result, is true if it is that of an earlier call.
	Replayed = "semel/replayed"
	// Problem, in a result, is the code of an error that is Semel's and not the tool's.
	Problem = "semel/problem"
)

var keyNames = []string{Key, "io.modelcontextprotocol/idempotencyKey", "io.modelcontextprotocol/idempotency-key"}

// KeyOf returns the key in a call's _meta, or "" if it has none.
func KeyOf(meta map[string]json.RawMessage) (key string, err error) {
	for _, name := range keyNames {
		found, err := ReadKey(name, meta[name])
		switch {
		case err != nil:
			return "", err
		case found == "":
		case key != "" && found != key:
			return "", fmt.Errorf("_meta has two different keys, one of them under %s", name)
		default:
			key = found
		}
	}
	return key, nil
}

// ReadKey checks the JSON value of the named member. Null is no key.
func ReadKey(name string, value json.RawMessage) (key string, err error) {
	if IsNull(value) {
		return "", nil
	}
	if err := json.Unmarshal(value, &key); err != nil {
		return "", fmt.Errorf("%s is not a string", name)
	}
	if err := (semel.Identity{Key: key}).Validate(); err != nil {
		return "", fmt.Errorf("%s: %w", name, err)
	}
	return key, nil
}

// IsNull reports whether a member is absent or null.
func IsNull(value json.RawMessage) bool {
	return len(value) == 0 || string(bytes.TrimSpace(value)) == "null"
}

// Fingerprint is the same for equal calls. If fields are named, only those
// arguments count.
func Fingerprint(tool string, arguments json.RawMessage, fields ...string) []byte {
	if IsNull(arguments) {
		arguments = json.RawMessage("{}")
	}
	fingerprint, _ := canon.Fingerprint(tool, arguments, fields...) // What has no canonical form counts byte for byte.
	return fingerprint
}
