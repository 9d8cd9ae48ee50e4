package main

import (
	"slices"
	"testing"
	"time"
)

func TestTheCheckerSeesEachKindOfDamageToAnAlarm(t *testing.T) {
	second := func(n float64) time.Time { return time.UnixMilli(int64(n * 1000)) }
	sound := func() alarmTrace {
		return alarmTrace{span{second(0.5), second(9.5)}, span{second(1.5), second(4.5)}, []time.Time{second(2), second(3), second(4), second(5)}}
	}
	add := func(n float64) func(*alarmTrace) { return func(a *alarmTrace) { a.ticks = append(a.ticks, second(n)) } }
	tryDamage(t, sound, func(v *verdict, got alarmTrace) { v.judgeAlarm(0, got) }, map[string]damage[alarmTrace]{
		"the first is lost": {func(a *alarmTrace) { a.ticks = a.ticks[1:] }, g11},
		"one is skipped":    {func(a *alarmTrace) { a.ticks = slices.Delete(a.ticks, 1, 2) }, g11},
		"none came":         {func(a *alarmTrace) { a.ticks = nil }, g11},
		"one is doubled":    {add(3), g11},
		"a late gap":        {add(7), g11},
		"one is made up":    {add(0), g11},
	})
}
