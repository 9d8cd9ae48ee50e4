package admin

import (
	"context"
	"fmt"
	"time"

	"github.com/semel/semel/internal/kit/text"
	"github.com/semel/semel/internal/upkeep"
)

func (d *doctor) examinePurging(ctx context.Context) error {
	failing, err := upkeep.FailingPurges(ctx, d.db)
	if err != nil {
		return err
	}
	var faults []fault
	for _, f := range failing {
		faults = append(faults, fault{true, Warning, "purge_failing",
			fmt.Sprintf("the purge of %s has failed %d times in a row since %s: %s", f.Name, f.Failures, f.Since.UTC().Format(time.RFC3339), f.Error),
			"Mend what the error names. Until then the tables grow."})
	}
	d.report("purge_failing", "purging", "no purge keeps failing", faults...)
	return nil
}

// longHoldback is how long rows that are gone may be kept from vacuum before it is reported.
const longHoldback = time.Minute

func (d *doctor) examineHoldback(ctx context.Context) error {
	h, err := readHoldback(ctx, d.db)
	if err != nil {
		return err
	}
	who, fix := fmt.Sprintf("%s %q", h.Kind, text.Clip(h.Name, 200)), "Commit it or roll it back, with COMMIT PREPARED or ROLLBACK PREPARED."
	switch h.Kind {
	case "session":
		who = fmt.Sprintf("the transaction of session %s (role %q, application %q, state %q)", h.Name, text.Safe(h.Role), text.Safe(h.Application), h.State)
		fix = "End that transaction, if need be with SELECT pg_terminate_backend(" + h.Name + ")."
	case "replication slot":
		fix = "End the long query on its standby, or drop the slot if nothing uses it."
	}
	d.report("old_transaction", "vacuum", "no old transaction holds it back", fault{h.For >= longHoldback, Warning, "old_transaction",
		fmt.Sprintf("%s has kept vacuum from removing rows for %s, so Semel's tables grow", who, h.For.Round(time.Second)), fix})
	return nil
}
