package history

import (
	"context"
	"fmt"
	"time"

	"github.com/semel/semel/internal/kit/text"
)

// leftovers is what a consumer has that a new name could not take over.
type leftovers struct {
	copies, unfinished int
	alarmed            bool
}

// succeed gives this consumer the keys and the place of a former one, which can then no
// longer start. If it is cut short, the next start does it again.
func (s *Start) succeed(ctx context.Context, former record) error {
	if former.RenamedTo != "" && former.RenamedTo != s.Name {
		return refuse("its Config.FormerName %q has been renamed to %q; name that one", former.Name, former.RenamedTo)
	}
	left, err := s.retire(ctx)
	switch {
	case err != nil:
		return err
	case left.copies > 0:
		return refuse("consumer %q is still running, and both would run each task; stop it first. A copy that was killed counts for 90 seconds", former.Name)
	case left.unfinished > 0:
		return refuse("consumer %q has %s, which would be stranded; let its worker finish them, or discard them", former.Name, text.Count(left.unfinished, "unfinished task"))
	case left.alarmed:
		return refuse("Postgres has lost commits of consumer %q; run `semel recover`, and let its worker catch up first", former.Name)
	}
	for after, more := (keyPlace{}), true; more; {
		if more, err = s.copyKeys(ctx, &after); err != nil {
			return fmt.Errorf("copy the keys of consumer %s: %w", former.Name, err)
		}
	}
	if former.Filter == nil && former.Stream != "" {
		former.Filter = s.filterOf(ctx, former)
	}
	acked, streamSeen, err := s.inherit(ctx, former)
	sameStream := former.Stream == s.Stream && !s.durable.StreamBegan.After(time.Unix(0, streamSeen))
	if err == nil && sameStream {
		s.Feed.StartAt(acked + 1)
	}
	return err
}
