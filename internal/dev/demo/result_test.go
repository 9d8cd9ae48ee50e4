package demo

import (
	"strings"
	"testing"
	"unicode/utf8"
)

func TestALossDoesNotHideADouble(t *testing.T) {
	found := map[string]int{orderID(0): 3, orderID(2): 1, "never sent": 1}
	if got, want := newTally(found, 5, orderID), (tally{found: 5, lost: 3, doubled: 3}); got != want {
		t.Errorf("got %+v, want %+v", got, want)
	}
}

func TestOnlySemelsDamageFailsTheDemo(t *testing.T) {
	for want, tallies := range map[string][2]tally{
		"":                                 {plain: {lost: 1, doubled: 2}},
		"rows: Semel lost 1 and doubled 0": {withSemel: {lost: 1}},
		"rows: Semel lost 0 and doubled 2": {withSemel: {doubled: 2}},
	} {
		got := ""
		if err := judge([]result{{what: "events"}, {"rows", tallies}}); err != nil {
			got = err.Error()
		}
		if got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}

func TestProgressIsRedrawnInPlaceAndNeverWraps(t *testing.T) {
	var out strings.Builder
	s := screen{out: &out, terminal: true}
	b := bar{name: "retry on any error", done: MaxTasks / 2, total: MaxTasks, kills: 12}
	for _, last := range []bool{false, false, true, false} {
		s.progress([2]bar{b, b}, last)
	}
	if n := strings.Count(out.String(), "\x1b[2A"); n != 2 {
		t.Errorf("the cursor went up %d times, want 2: a new act starts below the last", n)
	}
	if line := s.draw(b); utf8.RuneCountInString(line) > 80 || strings.Count(line, "█") != strings.Count(line, "░") {
		t.Errorf("half way is drawn as %q", line)
	}
}
