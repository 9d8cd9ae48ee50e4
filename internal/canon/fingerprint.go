package canon

import (
	"slices"
	"strings"

	"github.com/semel/semel/internal/kit/digest"
)

// version is the first byte of every fingerprint.
const version = 1

// Fingerprint identifies the content of a message. A JSON payload counts in
// its canonical form, or only by the named fields if it has any of them; a
// field is a dotted path. Any other payload counts byte for byte, and the
// error says why it is not JSON. The fingerprint is valid either way.
func Fingerprint(subject string, payload []byte, fields ...string) ([]byte, error) {
	canonical, err := JSON(payload)
	if err != nil {
		return fingerprint(subject, "bytes", string(payload)), err
	}
	if len(fields) > 0 {
		parts, found := []string{subject, "fields"}, false
		for _, field := range slices.Compact(slices.Sorted(slices.Values(fields))) {
			parts = append(parts, field, pick(canonical, strings.Split(field, "."), &found))
		}
		// With none of the fields there, all payloads would look the same.
		if found {
			return fingerprint(parts...), nil
		}
	}
	return fingerprint(subject, "json", string(canonical)), nil
}

func fingerprint(parts ...string) []byte {
	sum := digest.Sum("semel/fingerprint/v1", parts...)
	return append([]byte{version}, sum[:]...)
}

// pick returns what lies at a path in canonical JSON, and sets found if anything
// does. Names match in any letter case, as they do when encoding/json fills a
// struct. An array keeps a place for each element, so that a value cannot move
// to another element unnoticed.
func pick(canonical []byte, path []string, found *bool) string {
	if len(path) == 0 {
		*found = true
		return string(canonical)
	}
	var values []string
	p := parser{in: canonical}
	switch p.peek() {
	case '[':
		_ = p.list('[', ']', func() error { // Canonical JSON parses.
			start := p.at
			err := p.value(0)
			values = append(values, pick(canonical[start:p.at], path, found))
			return err
		})
		return "[" + strings.Join(values, ",") + "]"
	case '{':
		members, _ := p.object(0)
		for _, m := range members {
			if strings.EqualFold(string(canonical[m.start+1:m.colon-1]), path[0]) {
				values = append(values, pick(canonical[m.colon+1:m.end], path[1:], found))
			}
		}
	}
	return strings.Join(values, ";")
}
