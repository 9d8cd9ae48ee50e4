// Package canon gives each JSON value one spelling, and fingerprints payloads.
// Both are stored formats, described in docs/wire.md.
package canon

import (
	"bytes"
	"errors"
	"fmt"
	"slices"
	"unicode/utf8"
)

// MaxDepth is how deep arrays and objects may nest.
const MaxDepth = 100

// TrimBOM removes a leading UTF-8 byte order mark.
func TrimBOM(data []byte) []byte { return bytes.TrimPrefix(data, []byte("\xef\xbb\xbf")) }

// JSON returns the canonical form of one JSON value: no white space, members
// sorted, and one way to write each string and number.
func JSON(data []byte) ([]byte, error) {
	p := parser{in: TrimBOM(data)}
	if !utf8.Valid(p.in) {
		return nil, errors.New("JSON is not valid UTF-8")
	}
	p.out, p.members = make([]byte, 0, len(p.in)), make([]member, 0, 16)
	if err := p.value(0); err != nil {
		return nil, err
	}
	if p.peek(); p.at < len(p.in) {
		return nil, p.unexpected()
	}
	return p.out, nil
}

type parser struct {
	in, out []byte
	at      int
	// members has those of all the objects that are open, the innermost last.
	members []member
	scratch []byte
}

// member locates `"name":value` in the output.
type member struct{ start, colon, end int }

// peek skips white space and returns the next byte, or 0 at the end.
func (p *parser) peek() byte {
	for ; p.at < len(p.in); p.at++ {
		if c := p.in[p.at]; c > ' ' || c != ' ' && c != '\t' && c != '\r' && c != '\n' {
			return c
		}
	}
	return 0
}

// take copies the next byte if it is c.
func (p *parser) take(c byte) bool {
	if p.peek() != c {
		return false
	}
	p.at++
	p.out = append(p.out, c)
	return true
}

func (p *parser) unexpected() error {
	switch {
	case p.at >= len(p.in):
		return errors.New("JSON ends too early")
	case p.in[p.at] == 0:
		return fmt.Errorf("JSON has a NUL byte at offset %d", p.at)
	}
	r, _ := utf8.DecodeRune(p.in[p.at:])
	return fmt.Errorf("JSON has an unexpected %q at offset %d", r, p.at)
}

func (p *parser) value(depth int) error {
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

func (p *parser) list(opening, closing byte, item func() error) error {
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

// object returns its members as they lay before sorting. They are valid until the parser reads on.
func (p *parser) object(depth int) ([]member, error) {
	outer := len(p.members)
	err := p.list('{', '}', func() error {
		m := member{start: len(p.out)}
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
		p.members = append(p.members, m)
		return err
	})
	if err != nil {
		return nil, err
	}
	members := p.members[outer:]
	p.members = p.members[:outer]
	p.sort(members)
	return members, nil
}

// sort is stable: which of two members of one name comes last has a meaning.
func (p *parser) sort(members []member) {
	byName := func(a, b member) int {
		return bytes.Compare(p.out[a.start+1:a.colon-1], p.out[b.start+1:b.colon-1])
	}
	if slices.IsSortedFunc(members, byName) {
		return
	}
	first := members[0].start
	slices.SortStableFunc(members, byName)
	sorted := slices.Grow(p.scratch[:0], len(p.out)-first)
	for _, m := range members {
		sorted = append(append(sorted, p.out[m.start:m.end]...), ',')
	}
	copy(p.out[first:], sorted[:len(sorted)-1])
	p.scratch = sorted
}
