package canon

import (
	"bytes"
	"reflect"
	"unicode/utf8"
)

// hasRivalMembers reports whether two members whose names differ, as "cents" and
// "Cents" do, fill one field of t. The later one would win, and a fingerprint does
// not record their order.
func hasRivalMembers(document []byte, t reflect.Type) (found bool) {
	if !mayHaveRivalNames(document) {
		return false
	}
	rootOf(document).walk(t, func(n node, t reflect.Type) {
		if found || !n.isPlainStruct(t) {
			return
		}
		filledBy := map[int]string{}
		for _, member := range n.children() {
			i := fieldFor(fieldsOf(t), member.name)
			rival, filled := filledBy[i]
			found = found || i >= 0 && filled && rival != member.name
			filledBy[i] = member.name
		}
	})
	return found
}

// mayHaveRivalNames is one quick pass that clears nearly every payload: its names
// are plain ASCII, and no two differ only in letter case.
func mayHaveRivalNames(document []byte) bool {
	var names [64][]byte // A hash table, by the name in lower case.
	used := 0
	for name, rest := nextName(document); name != nil; name, rest = nextName(rest) {
		var hash uint
		for _, c := range name {
			if c == '\\' || c >= utf8.RuneSelf {
				return true
			}
			hash = hash*31 + uint(c|0x20)
		}
		for names[hash%64] != nil && !bytes.EqualFold(names[hash%64], name) {
			hash++
		}
		slot := &names[hash%64]
		if *slot == nil {
			*slot = name
			used++
		}
		if !bytes.Equal(*slot, name) || used == len(names) {
			return true
		}
	}
	return false
}

// nextName returns the next string that a colon follows, or nil.
func nextName(document []byte) (name, rest []byte) {
	p := parser{in: document}
	for {
		quote := bytes.IndexByte(document[p.at:], '"')
		if quote < 0 {
			return nil, nil
		}
		p.at += quote
		if name := p.passString(); p.peek() == ':' {
			return name, document[p.at:]
		}
	}
}
