package subject

import (
	"math/rand/v2"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/nats-io/nats-server/v2/server"
)

func TestCheck(t *testing.T) {
	for s, want := range map[string]string{
		"a": "", "a.é.b*": "", strings.Repeat("a", MaxLength): "", strings.Repeat("a", MaxLength+1): "limit",
		"": "empty", ".a": "empty", "a.": "empty", "a..b": "empty", "a b": "white space", "a\r\nPUB": "control", "\xff": "UTF-8",
		"$JS.API": "$", "a.*": "wildcard", ">": "wildcard", "a.>.b": "last token", ">.a": "last token",
	} {
		if err := Check(s); (err == nil) != (want == "") || err != nil && !strings.Contains(err.Error(), want) {
			t.Errorf("%.20q: got %v, want %q", s, err, want)
		}
	}
}

// all returns the valid patterns of up to n of the tokens.
func all(n int, tokens ...string) []string {
	list := slices.Clone(tokens)
	for i := 0; strings.Count(list[i], ".") < n-1; i++ {
		for _, token := range tokens {
			list = append(list, list[i]+"."+token)
		}
	}
	return slices.DeleteFunc(list, func(s string) bool { return CheckPattern(s) != nil })
}

func TestMatchingAgreesWithTheServer(t *testing.T) {
	patterns, subjects := all(3, "a", "a+", "*", ">"), all(4, "a", "a+", "aa")
	for _, pattern := range patterns {
		expression := regexp.MustCompile(Regexp(pattern))
		for _, s := range subjects {
			if want := server.SubjectMatchesFilter(s, pattern); Covers(pattern, s) != want || expression.MatchString(s) != want {
				t.Errorf("%s on %s: the server says %t", pattern, s, want)
			}
		}
		for _, other := range patterns {
			want := !slices.ContainsFunc(subjects, func(s string) bool { return Covers(other, s) && !Covers(pattern, s) })
			if got := Covers(pattern, other); got != want {
				t.Errorf("%s covers %s: got %t", pattern, other, got)
			}
			if want && pattern != other && Compare(other, pattern) >= 0 {
				t.Errorf("%s does not come before %s, which covers it", other, pattern)
			}
		}
	}
}

func TestReduceKeepsWhatIsMatched(t *testing.T) {
	patterns, subjects := all(3, "a", "b", "*", ">"), all(4, "a", "b", "c")
	random := rand.New(rand.NewPCG(1, 2))
	for range 300 {
		var some []string
		for range 1 + random.IntN(6) {
			some = append(some, patterns[random.IntN(len(patterns))])
		}
		reduced := Reduce(some)
		expression := regexp.MustCompile(Regexp(reduced...))
		for _, s := range subjects {
			if want := AnyCovers(some, s); AnyCovers(reduced, s) != want || expression.MatchString(s) != want {
				t.Fatalf("%v and %v differ on %s", some, reduced, s)
			}
		}
		for i, p := range reduced {
			if AnyCovers(slices.Delete(slices.Clone(reduced), i, i+1), p) {
				t.Fatalf("%v still has %s", reduced, p)
			}
		}
	}
}

func FuzzCheck(f *testing.F) {
	f.Add("a.*.>")
	f.Add("a.b(")
	f.Fuzz(func(t *testing.T, s string) {
		if CheckPattern(s) == nil && (!server.IsValidSubject(s) || !Covers(s, s)) || Check(s) == nil && !server.IsValidPublishSubject(s) {
			t.Errorf("%q passes, and the server refuses it", s)
		}
	})
}

func TestIntersect(t *testing.T) {
	for pair, want := range map[[2]string]string{
		{"a.b", "a.b"}: "a.b", {"a.b", "a.c"}: "", {"a.*", "*.b"}: "a.b", {"a.>", "*.b.*"}: "a.b.*",
		{"a.>", "a"}: "", {"a.*", "a.>"}: "a.*", {">", "a.>"}: "a.>", {"a.*", "a.b.c"}: "",
	} {
		for _, p := range [][2]string{pair, {pair[1], pair[0]}} {
			if got := strings.Join(Intersect(p[:1], p[1:]), " "); got != want {
				t.Errorf("%q share %q, want %q", p, got, want)
			}
		}
	}
}
