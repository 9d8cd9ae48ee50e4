package canon

import (
	"bytes"
	"fmt"
	"strconv"
	"strings"
	"unicode/utf16"
	"unicode/utf8"
)

// string writes every character as itself, except for the quote and the
// backslash, and \u escapes for control characters and unpaired surrogates.
func (p *parser) string() error {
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

func (p *parser) escape() (rune, bool) {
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

// codeUnit reads \uXXXX without moving on.
func (p *parser) codeUnit() (rune, bool) {
	if p.at+6 > len(p.in) || p.in[p.at] != '\\' || p.in[p.at+1] != 'u' {
		return 0, false
	}
	n, err := strconv.ParseUint(string(p.in[p.at+2:p.at+6]), 16, 16)
	return rune(n), err == nil
}

// maxPadding is the most zeros that an integer is written out with.
const maxPadding = 20

// number works on the digits as text, so that none is lost. The value is
// written as digits with no zero at either end, times a power of ten.
func (p *parser) number() error {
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
	if 0 <= exponent && exponent <= maxPadding {
		p.out = append(p.out, "00000000000000000000"[:exponent]...)
	} else {
		p.out = strconv.AppendInt(append(p.out, 'e'), exponent, 10)
	}
	return nil
}

func (p *parser) skip(oneOf string) bool {
	if p.at == len(p.in) || strings.IndexByte(oneOf, p.in[p.at]) < 0 {
		return false
	}
	p.at++
	return true
}

func (p *parser) digits() []byte {
	start := p.at
	for p.at < len(p.in) && '0' <= p.in[p.at] && p.in[p.at] <= '9' {
		p.at++
	}
	return p.in[start:p.at]
}
