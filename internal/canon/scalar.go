package canon

import (
	"bytes"
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"math/bits"
	"strconv"
	"strings"
	"unicode/utf16"
	"unicode/utf8"
)

// string writes every character as itself, except for the quote and the
// backslash, and \u escapes for control characters and unpaired surrogates.
func (p *parser) string() error {
	p.take('"')
	for {
		start := p.at
		p.at = plainUntil(p.in, start)
		if p.at == len(p.in) || p.in[p.at] < ' ' {
			return p.unexpected()
		}
		if p.in[p.at] == '"' {
			p.at++
			p.out = append(p.out, p.in[start:p.at]...)
			return nil
		}
		p.out = append(p.out, p.in[start:p.at]...)
		r, ok := p.escape()
		switch {
		case !ok:
			return fmt.Errorf("JSON has a bad escape at offset %d", p.at)
		case r == '"' || r == '\\':
			p.out = append(p.out, '\\', byte(r))
		case r < ' ' || utf16.IsSurrogate(r):
			p.out = hex.AppendEncode(append(p.out, `\u`...), []byte{byte(r >> 8), byte(r)})
		default:
			p.out = utf8.AppendRune(p.out, r)
		}
	}
}

// plainUntil returns the offset of the first quote, backslash or control character from at on, or else the length.
func plainUntil(data []byte, at int) int {
	const ones = 0x0101010101010101
	// below sets the high bit of the first byte that is less than n, and of none before it.
	below := func(word, n uint64) uint64 { return (word - n*ones) &^ word & (0x80 * ones) }
	for ; at+8 <= len(data); at += 8 {
		word := binary.LittleEndian.Uint64(data[at:])
		if found := below(word^'"'*ones, 1) | below(word^'\\'*ones, 1) | below(word, ' '); found != 0 {
			return at + bits.TrailingZeros64(found)/8
		}
	}
	for at < len(data) && data[at] >= ' ' && data[at] != '"' && data[at] != '\\' {
		at++
	}
	return at
}

// passString moves from a string's opening quote to behind its end, and returns its text as it is written.
func (p *parser) passString() []byte {
	start := p.at + 1
	for end := start; end < len(p.in); end++ {
		switch end = plainUntil(p.in, end); {
		case end == len(p.in):
		case p.in[end] == '"':
			p.at = end + 1
			return p.in[start:end]
		case p.in[end] == '\\':
			end++
		}
	}
	p.at = len(p.in)
	return nil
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
		p.scratch = append(append(p.scratch[:0], whole...), fraction...)
		digits, exponent = p.scratch, -int64(len(fraction))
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
