// Package subject checks and matches NATS subjects.
package subject

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/semel/semel/internal/kit/text"
)

// MaxLength keeps a subject well inside the server's control line, which it
// enforces by closing the connection for good.
const MaxLength = 1024

// Check says why nothing can be published on s.
func Check(s string) error {
	if err := CheckPattern(s); err != nil {
		return err
	}
	if strings.HasPrefix(s, "$") {
		return fmt.Errorf("subject %q starts with $, which the server keeps for its own API", s)
	}
	for token := range strings.SplitSeq(s, ".") {
		if token == "*" || token == ">" {
			return fmt.Errorf("subject %q holds a wildcard", s)
		}
	}
	return nil
}

// CheckPattern says why s is no subject, where wildcards are allowed.
func CheckPattern(s string) error {
	switch {
	case len(s) > MaxLength:
		return fmt.Errorf("subject %q is %d bytes long, and the limit is %d", text.Clip(s, 40), len(s), MaxLength)
	case !utf8.ValidString(s) || strings.ContainsFunc(s, func(r rune) bool { return unicode.IsSpace(r) || unicode.IsControl(r) }):
		return fmt.Errorf("subject %q holds white space, a control character or invalid UTF-8", s)
	case s == "" || s[0] == '.' || s[len(s)-1] == '.' || strings.Contains(s, ".."):
		return fmt.Errorf("subject %q has an empty token", s)
	case strings.HasPrefix(s, ">.") || strings.Contains(s, ".>."):
		return fmt.Errorf("subject %q has > before its last token", s)
	}
	return nil
}

// Covers reports whether pattern matches s or, if s is a pattern too, all that
// s matches.
func Covers(pattern, s string) bool {
	for {
		want, patternRest, patternMore := strings.Cut(pattern, ".")
		got, rest, more := strings.Cut(s, ".")
		switch {
		case want == ">":
			return true
		case want != got && (want != "*" || got == ">"), patternMore != more:
			return false
		case !more:
			return true
		}
		pattern, s = patternRest, rest
	}
}

// AnyCovers reports whether one of the patterns covers s.
func AnyCovers(patterns []string, s string) bool {
	return slices.ContainsFunc(patterns, func(p string) bool { return Covers(p, s) })
}

// Compare orders patterns from the most specific: token by token, a literal
// comes before *, and * before >.
func Compare(a, b string) int {
	rank := func(token string) int { return slices.Index([]string{"*", ">"}, token) }
	return slices.CompareFunc(strings.Split(a, "."), strings.Split(b, "."), func(x, y string) int {
		return cmp.Or(cmp.Compare(rank(x), rank(y)), cmp.Compare(x, y))
	})
}

// Reduce returns the patterns, sorted, without those that another one covers.
func Reduce(patterns []string) []string {
	all := slices.Compact(slices.Sorted(slices.Values(patterns)))
	return slices.DeleteFunc(slices.Clone(all), func(s string) bool {
		return slices.ContainsFunc(all, func(p string) bool { return p != s && Covers(p, s) })
	})
}

// Regexp returns an expression, valid in Go and in Postgres, for the subjects
// that any of the patterns matches.
func Regexp(patterns ...string) string {
	alternatives := make([]string, len(patterns))
	for i, pattern := range patterns {
		tokens := strings.Split(pattern, ".")
		for j, token := range tokens {
			switch token {
			case "*":
				tokens[j] = `[^.]+`
			case ">":
				tokens[j] = `.+`
			default:
				tokens[j] = regexp.QuoteMeta(text.Safe(token))
			}
		}
		alternatives[i] = strings.Join(tokens, `\.`)
	}
	return "^(" + strings.Join(alternatives, "|") + ")$"
}

// Intersect returns patterns for the subjects that both lists match.
func Intersect(a, b []string) []string {
	var shared []string
	for _, x := range a {
		for _, y := range b {
			if both, ok := intersect(strings.Split(x, "."), strings.Split(y, ".")); ok {
				shared = append(shared, strings.Join(both, "."))
			}
		}
	}
	return Reduce(shared)
}

func intersect(a, b []string) (both []string, ok bool) {
	for i := range min(len(a), len(b)) {
		switch {
		case a[i] == ">":
			return append(both, b[i:]...), true
		case b[i] == ">":
			return append(both, a[i:]...), true
		case a[i] == "*":
			both = append(both, b[i])
		case b[i] == "*", a[i] == b[i]:
			both = append(both, a[i])
		default:
			return nil, false
		}
	}
	return both, len(a) == len(b)
}
