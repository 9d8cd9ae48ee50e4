package admin_test

import (
	"strings"
	"testing"

	"github.com/semel/semel/admin"
)

func TestRepublishSendsOnlyWhatItsPreviewShowed(t *testing.T) {
	d := newDesk(t)
	events := d.Stream("EVENTS", "events.>")
	d.send(0, 2)
	d.must(events.Purge(t.Context()))
	request := republishAll
	request.DryRun = true
	request.Preview, request.DryRun = d.do(request, 2, 0), false

	// Someone else sends the first again. It is consumed, and so is a message that the preview never had.
	d.do(admin.Request{Action: admin.Republish, Filter: admin.Filter{Stream: "EVENTS", Key: "k0"}}, 1, 0)
	d.send(2, 3)
	d.requireEvents(0, 2)
	d.must(events.Purge(t.Context()))

	for _, target := range d.do(request, 1, 1).Targets {
		if changed := strings.Contains(target.Skipped, "has changed"); changed != (target.Key == "k0") {
			t.Errorf("%s is skipped because of %q", target.Key, target.Skipped)
		}
	}
	d.relay()
	d.requireEvents(1)
}
