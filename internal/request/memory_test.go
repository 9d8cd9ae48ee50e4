package request

import (
	"testing"
	"testing/synctest"
)

func smallServer() *Server {
	return &Server{Config: Config{MaxResponse: DefaultMaxSize}, memory: newMemory(MinInFlight, DefaultMaxSize)}
}

func TestAResponseWaitsForRoomAndLeavesNothingTaken(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := smallServer()
		var all []*Allowance
		for {
			a := s.Allow()
			if all = append(all, a); !a.Grow(t.Context(), DefaultMaxSize) {
				break
			}
			if len(all)*responseCopies*DefaultMaxSize > MinInFlight/2 {
				t.Fatalf("there was room for %d responses", len(all))
			}
		}
		waiter, ahead := all[len(all)-1], all[len(all)-2]
		go ahead.Send(DefaultMaxSize)
		if !waiter.Grow(t.Context(), DefaultMaxSize) {
			t.Error("a response that is being sent has kept another waiting")
		}
		for _, a := range all {
			a.Release()
		}
		if all[0].Grow(t.Context(), 2*DefaultMaxSize) || s.memory.responses.Used()+s.memory.reserve.Used() > 0 {
			t.Error("memory is taken after its request has ended")
		}
	})
}

func TestSmallBodiesAreParsedBesideTheLargest(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, ctx := smallServer(), t.Context()
		var large, small bool
		s.Allow().Parse(ctx, 1<<30, func() {
			large, small = s.Allow().Parse(ctx, 1<<30, func() {}), s.Allow().Parse(ctx, 100<<10, func() {})
		})
		if large || !small {
			t.Errorf("a large body found room: %t, and a small one: %t", large, small)
		}
	})
}
