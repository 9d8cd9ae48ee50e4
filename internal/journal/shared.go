package journal

import "context"

// failureOfAnother returns the failure of a shared call, if the task that met it has gone on.
// Tasks that share calls share that too, or the second would make the call whose
// fallback the first has made.
func (c *call) failureOfAnother(ctx context.Context, r *Effect) error {
	if r.Attempt == 0 || !c.run.isTask() {
		return nil
	}
	ctx, cancel := c.run.Borrow(ctx)
	defer cancel()
	records, err := failuresOfOthers(ctx, c.run.DB, c.run.holder(), r)
	if err != nil {
		return c.interrupted("read the journal", err)
	}
	wentOn := goneOnFrom(records)
	for _, record := range records {
		if record.At.step == c.at.step && record.State == failureOpen && wentOn[record.ID] {
			return replayOf(record)
		}
	}
	return nil
}
