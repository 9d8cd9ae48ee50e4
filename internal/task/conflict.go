package task

import (
	"context"
	"fmt"

	"github.com/semel/semel/internal/canon"
	"github.com/semel/semel/internal/schema"
)

// explainConflict adds to a conflict's error how its message differs from the first
// one with its key. That is stored only while its task is unfinished.
func (s *session) explainConflict(ctx context.Context, seat *seat) error {
	var first schema.Message
	b := s.e.DB.ByIndex()
	pendingMessage(b, seat.id, &first)
	if err := s.tx.Send(ctx, b); err != nil || first.Subject == "" {
		return err
	}
	difference := canon.Differences(first.Payload, seat.Message.Payload).Clause()
	if first.Subject != seat.Message.Subject {
		difference += fmt.Sprintf(" (the first came on %s)", first.Subject)
	}
	seat.decision.Err = fmt.Errorf("%w%s", seat.decision.Err, difference)
	return nil
}
