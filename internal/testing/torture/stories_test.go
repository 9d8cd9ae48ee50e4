package main

import "testing"

func TestTheCheckerSeesEachKindOfDamageToAStory(t *testing.T) {
	type trace struct {
		rows []storyRow
		reading
	}
	sound := func() trace { return trace{[]storyRow{{Text: "a b "}}, reading{words: []string{"a ", "b "}}} }
	tryDamage(t, sound, func(v *verdict, got trace) { v.judgeStory(0, got.rows, got.reading) }, map[string]damage[trace]{
		"a word is missing":        {func(s *trace) { s.words = s.words[:1] }, following},
		"a failed try's word":      {func(s *trace) { s.words = append(s.words, "c ") }, following},
		"an event is out of place": {func(s *trace) { s.misplaced++ }, following},
	})
}
