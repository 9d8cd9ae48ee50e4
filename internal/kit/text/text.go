// Package text keeps what users wrote from acting as anything but text.
package text

import (
	"fmt"
	"strings"
	"unicode"
	"unicode/utf8"
)

// Safe returns s as one line that a terminal, a log, a header and a Postgres
// text column all take as it is. Control characters, direction overrides and
// bytes that are not UTF-8 become escapes.
func Safe(s string) string {
	if utf8.ValidString(s) && !strings.ContainsFunc(s, active) {
		return s
	}
	var b strings.Builder
	for len(s) > 0 {
		r, size := utf8.DecodeRuneInString(s)
		switch {
		case r == '\n':
			b.WriteString(`\n`)
		case size == 1 && (r == utf8.RuneError || active(r)):
			fmt.Fprintf(&b, `\x%02x`, s[0])
		case active(r):
			fmt.Fprintf(&b, `\u%04x`, r)
		default:
			b.WriteString(s[:size])
		}
		s = s[size:]
	}
	return b.String()
}

// Clip is Safe, cut to at most limit bytes plus an ellipsis.
func Clip(s string, limit int) string {
	if len(s) > limit+utf8.UTFMax {
		s = s[:limit+utf8.UTFMax]
	}
	if s = Safe(s); len(s) <= limit {
		return s
	}
	return strings.ToValidUTF8(s[:limit], "") + "…"
}

func active(r rune) bool {
	return unicode.IsControl(r) || r > 0x7f && unicode.In(r, unicode.Bidi_Control, unicode.Zl, unicode.Zp)
}

// CheckName checks the name of a consumer, message, memo or effect, or a label.
func CheckName(what, name string) error {
	if name == "" || len(name) > 255 || Safe(name) != name {
		return fmt.Errorf("semel: %s is %q; it must be 1 to 255 bytes of UTF-8 with no control characters", what, Clip(name, 40))
	}
	return nil
}

// Schedule names a schedule in a sentence.
func Schedule(scope, name string) string {
	if scope == "" {
		return fmt.Sprintf("schedule %q", name)
	}
	return fmt.Sprintf("schedule %q of scope %q", name, scope)
}
