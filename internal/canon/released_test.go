package canon

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"testing"
	"unicode/utf16"
	"unicode/utf8"
)

func TestCanonicalFormIsTheReleasedOne(t *testing.T) {
	pieces := strings.Split(`{|}|[|]|,|:|"|\|\\|\"|\n|\u001F|\ud83d|\ude00|\u00|-|0|10|.|.50|e|E-7|e+30|null|{"b":1,"a":2,"b":0}|plain text of some length|東京| |!|#`, "|")
	pieces = append(pieces, "\x00", "\x1f", "\x7f", "\xff", "\n")
	random := rand.New(rand.NewPCG(3, 4))
	for range 5000 {
		data := []byte(spell(random, random, 4))
		for range 6 {
			wantAsReleased(t, data)
			data = slices.Insert(data, random.IntN(len(data)+1), []byte(pieces[random.IntN(len(pieces))])...)
		}
		var joined string
		for range random.IntN(8) {
			joined += pieces[random.IntN(len(pieces))]
		}
		wantAsReleased(t, []byte(joined))
		wantAsReleased(t, []byte(`"`+joined+`"`))
	}
	// Strings are read a word at a time, so each byte is tried at each place in one.
	for c := range 256 {
		for before := range 18 {
			for _, filler := range []string{"a", " ", "#", "]", "é"} {
				wantAsReleased(t, slices.Concat([]byte(`"`+strings.Repeat(filler, before)), []byte{byte(c)}, []byte(`n and so on"`)))
			}
		}
	}
}

func wantAsReleased(t *testing.T, data []byte) {
	t.Helper()
	got, err := JSON(data)
	want, wantErr := releasedJSON(data)
	if !bytes.Equal(got, want) || fmt.Sprint(err) != fmt.Sprint(wantErr) {
		t.Fatalf("%q became %q (%v), and in the releases %q (%v)", data, got, err, want, wantErr)
	}
}

// releasedJSON is the code that made the fingerprints which users have stored. Never edit it.
func releasedJSON(data []byte) ([]byte, error) {
	p := releasedParser{in: TrimBOM(data)}
	if !utf8.Valid(p.in) {
		return nil, errors.New("JSON is not valid UTF-8")
	}
	p.out = make([]byte, 0, len(p.in))
	if err := p.value(0); err != nil {
		return nil, err
	}
	if p.peek(); p.at < len(p.in) {
		return nil, p.unexpected()
	}
	return p.out, nil
}

type releasedParser struct {
	in, out []byte
	at      int
}

type releasedMember struct{ start, colon, end int }

func (p *releasedParser) peek() byte {
	for ; p.at < len(p.in); p.at++ {
		if c := p.in[p.at]; c != ' ' && c != '\t' && c != '\r' && c != '\n' {
			return c
		}
	}
	return 0
}

func (p *releasedParser) take(c byte) bool {
	if p.peek() != c {
		return false
	}
	p.at++
	p.out = append(p.out, c)
	return true
}

func (p *releasedParser) unexpected() error {
	switch {
	case p.at >= len(p.in):
		return errors.New("JSON ends too early")
	case p.in[p.at] == 0:
		return fmt.Errorf("JSON has a NUL byte at offset %d", p.at)
	}
	r, _ := utf8.DecodeRune(p.in[p.at:])
	return fmt.Errorf("JSON has an unexpected %q at offset %d", r, p.at)
}

func (p *releasedParser) value(depth int) error {
	switch c := p.peek(); {
	case (c == '{' || c == '[') && depth == MaxDepth:
		return fmt.Errorf("JSON is nested more than %d levels deep", MaxDepth)
	case c == '{':
		_, err := p.object(depth + 1)
		return err
	case c == '[':
		return p.list('[', ']', func() error { return p.value(depth + 1) })
	case c == '"':
		return p.string()
	case c == '-' || '0' <= c && c <= '9':
		return p.number()
	}
	for _, word := range [...]string{"true", "false", "null"} {
		if bytes.HasPrefix(p.in[p.at:], []byte(word)) {
			p.at += len(word)
			p.out = append(p.out, word...)
			return nil
		}
	}
	return p.unexpected()
}

func (p *releasedParser) list(opening, closing byte, item func() error) error {
	if p.take(opening); p.take(closing) {
		return nil
	}
	for {
		if err := item(); err != nil {
			return err
		}
		if p.take(closing) {
			return nil
		}
		if !p.take(',') {
			return p.unexpected()
		}
	}
}

func (p *releasedParser) object(depth int) ([]releasedMember, error) {
	members := make([]releasedMember, 0, 8)
	err := p.list('{', '}', func() error {
		m := releasedMember{start: len(p.out)}
		if p.peek() != '"' {
			return p.unexpected()
		}
		if err := p.string(); err != nil {
			return err
		}
		if m.colon = len(p.out); !p.take(':') {
			return p.unexpected()
		}
		err := p.value(depth)
		m.end = len(p.out)
		members = append(members, m)
		return err
	})
	if err != nil {
		return nil, err
	}
	p.sort(members)
	return members, nil
}

func (p *releasedParser) sort(members []releasedMember) {
	byName := func(a, b releasedMember) int {
		return bytes.Compare(p.out[a.start+1:a.colon-1], p.out[b.start+1:b.colon-1])
	}
	if slices.IsSortedFunc(members, byName) {
		return
	}
	first := members[0].start
	slices.SortStableFunc(members, byName)
	sorted := make([]byte, 0, len(p.out)-first)
	for _, m := range members {
		sorted = append(append(sorted, p.out[m.start:m.end]...), ',')
	}
	copy(p.out[first:], sorted[:len(sorted)-1])
}

func (p *releasedParser) string() error {
	p.take('"')
	for p.at < len(p.in) && p.in[p.at] >= ' ' {
		c := p.in[p.at]
		if c != '\\' {
			p.at++
			if p.out = append(p.out, c); c == '"' {
				return nil
			}
			continue
		}
		r, ok := p.escape()
		switch {
		case !ok:
			return fmt.Errorf("JSON has a bad escape at offset %d", p.at)
		case r == '"' || r == '\\':
			p.out = append(p.out, '\\', byte(r))
		case r < ' ' || utf16.IsSurrogate(r):
			p.out = fmt.Appendf(p.out, `\u%04x`, r)
		default:
			p.out = utf8.AppendRune(p.out, r)
		}
	}
	return p.unexpected()
}

func (p *releasedParser) escape() (rune, bool) {
	if p.at+1 < len(p.in) {
		if i := strings.IndexByte(`"\/bfnrt`, p.in[p.at+1]); i >= 0 {
			p.at += 2
			return rune("\"\\/\b\f\n\r\t"[i]), true
		}
	}
	r, ok := p.codeUnit()
	if !ok {
		return 0, false
	}
	p.at += 6
	if low, ok := p.codeUnit(); ok {
		if pair := utf16.DecodeRune(r, low); pair != utf8.RuneError {
			p.at += 6
			return pair, true
		}
	}
	return r, true
}

func (p *releasedParser) codeUnit() (rune, bool) {
	if p.at+6 > len(p.in) || p.in[p.at] != '\\' || p.in[p.at+1] != 'u' {
		return 0, false
	}
	n, err := strconv.ParseUint(string(p.in[p.at+2:p.at+6]), 16, 16)
	return rune(n), err == nil
}

const releasedPadding = 20

func (p *releasedParser) number() error {
	negative := p.skip("-")
	whole := p.digits()
	if len(whole) == 0 || len(whole) > 1 && whole[0] == '0' {
		return p.unexpected()
	}
	digits, exponent := whole, int64(0)
	if p.skip(".") {
		fraction := p.digits()
		if len(fraction) == 0 {
			return p.unexpected()
		}
		digits, exponent = append(bytes.Clone(whole), fraction...), -int64(len(fraction))
	}
	if p.skip("eE") {
		start := p.at
		if p.skip("+-"); len(p.digits()) == 0 {
			return p.unexpected()
		}
		e, err := strconv.ParseInt(string(p.in[start:p.at]), 10, 32)
		if err != nil {
			return fmt.Errorf("JSON has an exponent beyond 32 bits at offset %d", start)
		}
		exponent += e
	}
	digits = bytes.TrimLeft(digits, "0")
	significant := bytes.TrimRight(digits, "0")
	exponent += int64(len(digits) - len(significant))
	if len(significant) == 0 {
		p.out = append(p.out, '0')
		return nil
	}
	if exponent != int64(int32(exponent)) {
		return fmt.Errorf("JSON has an exponent beyond 32 bits before offset %d", p.at)
	}
	if negative {
		p.out = append(p.out, '-')
	}
	p.out = append(p.out, significant...)
	if 0 <= exponent && exponent <= releasedPadding {
		p.out = append(p.out, "00000000000000000000"[:exponent]...)
	} else {
		p.out = strconv.AppendInt(append(p.out, 'e'), exponent, 10)
	}
	return nil
}

func (p *releasedParser) skip(oneOf string) bool {
	if p.at == len(p.in) || strings.IndexByte(oneOf, p.in[p.at]) < 0 {
		return false
	}
	p.at++
	return true
}

func (p *releasedParser) digits() []byte {
	start := p.at
	for p.at < len(p.in) && '0' <= p.in[p.at] && p.in[p.at] <= '9' {
		p.at++
	}
	return p.in[start:p.at]
}
