package text

import (
	"strings"
	"testing"
	"unicode"
	"unicode/utf8"
)

func TestSafe(t *testing.T) {
	for in, want := range map[string]string{
		"": "", `plain \ "é" 😀 ` + "\ufffd": `plain \ "é" 😀 ` + "\ufffd",
		"a\r\nb": `a\x0d\nb`, "\x1b[2J\x00\x7f": `\x1b[2J\x00\x7f`, "\xff\ufffd\xc3": `\xff` + "\ufffd" + `\xc3`,
		"\u009b\u202e\u2028": `\u009b\u202e\u2028`,
	} {
		if got := Safe(in); got != want {
			t.Errorf("Safe(%q) is %q, want %q", in, got, want)
		}
	}
}

func TestClip(t *testing.T) {
	for in, want := range map[string]string{"abcd": "abcd", "abcde": "abcd…", "abcé": "abc…", "\n\n": `\n\n`, "a😀😀😀": "a…"} {
		if got := Clip(in, 4); got != want {
			t.Errorf("Clip(%q, 4) is %q, want %q", in, got, want)
		}
	}
}

func FuzzSafe(f *testing.F) {
	f.Add("a\x1b\xff\u202e😀", uint8(7))
	f.Fuzz(func(t *testing.T, s string, limit uint8) {
		safe, clipped := Safe(s), Clip(s, int(limit))
		if !utf8.ValidString(safe) || strings.ContainsFunc(safe, unicode.IsControl) || Safe(safe) != safe || Safe(clipped) != clipped {
			t.Errorf("%q became %q and %q", s, safe, clipped)
		}
		if len(safe) <= int(limit) {
			if clipped != safe {
				t.Errorf("%q fits, and was cut to %q", safe, clipped)
			}
		} else if kept, cut := strings.CutSuffix(clipped, "…"); !cut || len(kept) > int(limit) || !strings.HasPrefix(safe, kept) {
			t.Errorf("%q was cut to %q", safe, clipped)
		}
	})
}
