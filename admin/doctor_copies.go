package admin

import (
	"context"
	"fmt"
	"strings"

	"github.com/semel/semel/internal/upkeep"
)

// shownCopies is the most copies of one version that a finding names.
const shownCopies = 5

// examineCopies lists the running workers and relays, in one finding for each
// consumer and version.
func (d *doctor) examineCopies(ctx context.Context) error {
	copies, err := upkeep.LiveCopies(ctx, d.db)
	if err != nil {
		return err
	}
	d.report("copies", "running copies", fmt.Sprintf(
		"%d recorded; a release that needs only schema version 1 records nothing, and is not listed", len(copies)))
	type build struct{ about, version string }
	var builds []build
	places := map[build][]string{}
	for _, c := range copies {
		b := build{"workers of " + c.Consumer, fmt.Sprintf("Semel %s for schema version %d", c.Version, c.SchemaVersion)}
		if c.Kind == upkeep.CopyRelay {
			b.about = "relays"
		}
		if places[b] == nil {
			builds = append(builds, b)
		}
		places[b] = append(places[b], fmt.Sprintf("%s (pid %d)", c.Host, c.PID))
	}
	for _, b := range builds {
		count := len(places[b])
		named := strings.Join(places[b][:min(count, shownCopies)], ", ")
		if count > shownCopies {
			named += fmt.Sprintf(" and %d more", count-shownCopies)
		}
		d.report("copy_version", b.about, fmt.Sprintf("%d running %s: %s", count, b.version, named))
	}
	return nil
}
