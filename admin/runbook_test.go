package admin_test

import (
	"crypto/rand"
	"errors"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"

	"github.com/semel/semel/admin"
	"github.com/semel/semel/internal/testing/parkedcases"
	"github.com/semel/semel/internal/testing/testenv"
)

// inFile returns what the pattern's group matches in a file, at least once.
func inFile(t *testing.T, path, pattern string) (found []string) {
	content, err := os.ReadFile(path)
	for _, match := range regexp.MustCompile(pattern).FindAllSubmatch(content, -1) {
		found = append(found, string(match[1]))
	}
	if len(found) == 0 {
		t.Fatalf("%s has no %s: %v", path, pattern, err)
	}
	return found
}

const runbook = "../docs/operations.md"

func TestEachReasonHasARemedyAndAPlaceInTheRunbook(t *testing.T) {
	documented := inFile(t, runbook, "(?m)^\\| `(\\w+)` \\|")
	for _, reason := range inFile(t, "../internal/schema/states.go", `Reason = "(\w+)"`) {
		if admin.Remedy(reason) == "" || !slices.Contains(documented, reason) {
			t.Errorf("%s has no remedy, or is not in the runbook", reason)
		}
	}
}

func TestTheRunbooksAccountsAreEnough(t *testing.T) {
	d := newDesk(t, &server.User{Username: "operator", Password: "operator", Permissions: &server.Permissions{
		Publish:   &server.SubjectPermission{Allow: inFile(t, runbook, `"(\$JS\.[^"]+)"`)},
		Subscribe: &server.SubjectPermission{Allow: []string{"_INBOX.>"}},
	}})
	d.send(0, 2)
	d.must(d.Stream("EVENTS", "events.>").DeleteMsg(t.Context(), 1))
	dead, unknown, stuck := d.Park("permanent"), d.Park("effect_unknown"), d.Park("no_stream")

	role := "operator_" + strings.ToLower(rand.Text())
	d.Exec(`CREATE ROLE ` + role + `; GRANT ` + role + ` TO CURRENT_USER`)
	defer d.Exec(`DROP OWNED BY ` + role + `; DROP ROLE ` + role)
	grants := inFile(t, runbook, "(?s)```sql\n(.*?)```")
	d.Exec(strings.ReplaceAll(grants[0], "semel_operator", role))
	pool := testenv.Pool(t, d.DatabaseURL+"&role="+role)
	defer pool.Close()
	_, js := testenv.Connect(t, d.NATS.URL(), nats.UserInfo("operator", "operator"))
	var err error
	d.Admin, err = admin.New(admin.Config{Pool: pool, JetStream: js})
	d.must(err)

	status, statusErr := d.Status(t.Context())
	_, inspectErr := d.Inspect(t.Context(), "", unknown.Key)
	_, activityErr := d.Activity(t.Context(), "", time.Hour)
	if d.must(errors.Join(statusErr, inspectErr, activityErr)); status.Consumers[0].Backlog == nil {
		t.Errorf("the backlog is unknown: %s", status.Consumers[0].BrokerError)
	}
	d.requireFaults("outbox_stuck:warning no_stream:problem retention:warning retention:warning retention:warning")
	if _, err := d.Do(t.Context(), admin.Request{Action: admin.Discard, Filter: admin.Filter{Key: dead.Key}, Actor: "viewer"}); err == nil {
		t.Fatal("a role that may only read has discarded a task")
	}

	d.Exec(strings.ReplaceAll(grants[1], "semel_operator", role))
	for _, r := range []admin.Request{
		onKey(admin.Redrive, dead.Key), onKey(admin.Abandon, dead.Key), onKey(admin.Discard, dead.Key),
		found(unknown.Key), onKey(admin.Retry, stuck.Key), onKey(admin.Drop, stuck.Key),
	} {
		d.do(r, 1, 0)
	}
	d.do(republishAll, 1, 1)
	d.do(from(unknown.Key, "quote"), 1, 0)

	approvals := d.Approvals()
	approvals.Ask("", "r1", parkedcases.Request{Checks: 1, HoldLast: true})
	d.approve("r1")
	for _, key := range []string{"r1", "yet-to-come", dead.Key} {
		_, err := d.Cancel(t.Context(), admin.CancelRequest{Key: key, Actor: "tester"})
		d.must(err)
	}
	approvals.AwaitEnd("r1", "abandoned")
}
