package task

import (
	"context"
	"fmt"

	"github.com/semel/semel/internal/canon"
	"github.com/semel/semel/internal/schema"
)

// explainConflict adds to a conflict's error how its message differs from the first
// one with its key. That is stored only while its task is unfinished.
func (tr *transaction) explainConflict(ctx context.Context, t *task) error {
	var first schema.Message
	b := tr.e.DB.ByIndex()
	pendingMessage(b, t.id, &first)
	if err := tr.tx.Send(ctx, b); err != nil || first.Subject == "" {
		return err
	}
	difference := canon.Differences(first.Payload, t.Message.Payload).Clause()
	if first.Subject != t.Message.Subject {
		difference += fmt.Sprintf(" (the first came on %s)", first.Subject)
	}
	t.decision.Err = fmt.Errorf("%w%s", t.decision.Err, difference)
	return nil
}
