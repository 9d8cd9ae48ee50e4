package admin

import (
	"context"
	"fmt"
	"time"
)

func (d *doctor) examinePurging(ctx context.Context) error {
	failing, err := d.store.FailingPurges(ctx)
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
