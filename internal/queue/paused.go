package queue

import (
	"context"
	"slices"

	"github.com/semel/semel/internal/schema/pause"
)

// A paused task stays due, and mayRun passes over it. A paused consumer pulls nothing. The messages of a
// paused scope or subject are copied to the queue, where they are in nobody's way.

func (s *Scheduler) pauses() *pause.List { return s.Engine.Ledger.Pauses.Last() }

func (s *Scheduler) isPaused(d *Delivery) bool {
	return d.Identity.Key != "" && s.pauses().OfTask(d.Identity.Scope, d.Message.Subject) != nil
}

// heedPauses acts on what has changed since it was last called.
func (s *Scheduler) heedPauses() {
	before, now := s.heeded, s.pauses().All
	s.heeded = now
	begun, ended := without(now, before), without(before, now)
	for _, p := range begun {
		s.Engine.Logger.Warn("semel: an operator has paused work, until `semel resume`", "what", p.String(), "actor", p.Actor)
	}
	for _, p := range ended {
		s.Engine.Logger.Info("semel: an operator has resumed work", "what", p.String())
	}
	if slices.ContainsFunc(begun, func(p pause.Pause) bool { return p.Kind != pause.Effect }) {
		s.giveBackAll(false) // Otherwise each would be parked by itself.
	}
	if len(ended) > 0 {
		s.due.rewind()
	}
}

func without(all, some []pause.Pause) []pause.Pause {
	left := make(map[pause.Target]bool, len(some))
	for _, p := range some {
		left[p.Target] = true
	}
	return slices.DeleteFunc(slices.Clone(all), func(p pause.Pause) bool { return left[p.Target] })
}

func (s *Scheduler) observePauses(ctx context.Context) {
	stop, err := s.Engine.Telemetry.ObservePauses(s.Engine.Ledger.Pauses)
	if err != nil {
		s.Engine.Logger.Warn("semel: the metric for pauses could not be set up", "error", err)
		return
	}
	<-ctx.Done()
	stop()
}
