package main

import "testing"

func TestTheCheckerSeesEachKindOfDamageToAFallback(t *testing.T) {
	sound := func() fallbackTrace {
		return fallbackTrace{[]fallbackNote{{Provider: spareProvider}}, map[service]int{spareProvider: 1}}
	}
	tryDamage(t, sound, func(v *verdict, got fallbackTrace) { v.judgeFallback(0, got) }, map[string]damage[fallbackTrace]{
		"both providers": {func(f *fallbackTrace) { f.paid[usualProvider]++ }, g9},
		"paid twice":     {func(f *fallbackTrace) { f.paid[spareProvider]++ }, g4},
		"noted twice":    {func(f *fallbackTrace) { f.notes = append(f.notes, f.notes...) }, g1},
	})
}
