package canon

import (
	"bytes"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/semel/semel/internal/kit/text"
)

// maxNamed is the most members that a message names.
const maxNamed = 10

// Members is the dotted paths of some members of a JSON value. It holds no values,
// so that it can be logged.
type Members []string

func (m Members) String() string {
	var names []string
	for _, path := range m[:min(len(m), maxNamed)] {
		names = append(names, strconv.Quote(text.Clip(path, 100)))
	}
	if len(m) > maxNamed {
		names = append(names, fmt.Sprint(len(m)-maxNamed, " more"))
	}
	return strings.Join(names, ", ")
}

// Clause is the members as an addition to a sentence about two values, or empty.
func (m Members) Clause() string {
	if len(m) == 0 {
		return ""
	}
	return " (they differ in " + m.String() + ")"
}

// Differences returns the members in which two JSON values differ, or only those
// of the given fields. It is empty if either is no JSON, or they differ as a whole.
func Differences(first, second []byte, fields ...string) (differing Members) {
	a, errA := JSON(first)
	b, errB := JSON(second)
	if errA != nil || errB != nil {
		return nil
	}
	for _, field := range fields {
		path := strings.Split(field, ".")
		if pick(a, path, new(bool)) != pick(b, path, new(bool)) {
			differing = append(differing, field)
		}
	}
	if len(differing) == 0 {
		differing.collect(rootOf(a), rootOf(b))
	}
	slices.Sort(differing)
	return slices.Compact(differing)
}

func (m *Members) collect(a, b node) {
	if bytes.Equal(a.text, b.text) {
		return
	}
	left, right := a.children(), b.children()
	switch {
	case a.startsWith('{') && b.startsWith('{'):
		m.collectMembers(left, right)
	case a.startsWith('[') && b.startsWith('[') && len(left) == len(right):
		for i := range left {
			m.collect(left[i], right[i])
		}
	case a.path != "":
		*m = append(*m, a.path)
	}
}

func (m *Members) collectMembers(left, right []node) {
	unmatched := map[string]node{}
	for _, member := range right {
		unmatched[member.name] = member
	}
	for _, member := range left {
		m.collect(member, unmatched[member.name])
		delete(unmatched, member.name)
	}
	for _, member := range unmatched {
		*m = append(*m, member.path)
	}
}

// Has reports whether a JSON value has anything at a dotted path.
func Has(document []byte, path string) (found bool) {
	if canonical, err := JSON(document); err == nil {
		pick(canonical, strings.Split(path, "."), &found)
	}
	return found
}
