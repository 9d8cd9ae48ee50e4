package admin_test

import (
	"net/http"
	"testing"

	"github.com/semel/semel/admin"
)

func TestBlockedKeyShowsInStatusConsoleAndDoctor(t *testing.T) {
	d := newDesk(t)
	const account = `<b>a1</b>`
	stop := d.Block(d.Config("bank"), account)
	status, err := d.Status(t.Context())
	d.must(err)
	if len(status.Queues) != 1 || len(status.Queues[0].Blocked) != 1 || len(status.Queues[0].Scopes) != 1 {
		t.Fatalf("the queues are %+v", status.Queues)
	}
	q := status.Queues[0]
	want := admin.BlockedKey{Scope: "acme", OrderingKey: account, Key: "post-0", State: "dead", Reason: "permanent", Since: q.Blocked[0].Since, Behind: 3}
	if q.Blocked[0] != want || q.Queued.Count != 3 || q.Behind != 3 || q.Scopes[0].Scope != "acme" || q.Scopes[0].Count != 3 {
		t.Errorf("the queue is %+v", q)
	}
	site := openSite(t, d.Env, admin.ConsoleConfig{Authorize: asAda})
	site.get("").want(http.StatusOK, "Queue of bank", account).
		follow("href", "key=post-0").want(http.StatusOK, "the account is closed")

	// A task behind the head has no row in the inbox yet, and is found all the same.
	site.get("key?key=post-2").want(http.StatusOK, "queued, and waits for its turn on the ordering key "+account, "Cancel…")

	d.await(1, `SELECT count(*) FROM semel.upkeep_copies`)
	d.requireFaults("queue_blocked:warning retention:warning")
	stop()
	d.requireFaults("queue_blocked:warning queue_unattended:warning retention:warning")
}
