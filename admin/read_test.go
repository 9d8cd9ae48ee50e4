package admin_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/semel/semel"
	"github.com/semel/semel/admin"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/internal/testing/testenv"
)

func TestTimelineRunsOverConsumersAndHops(t *testing.T) {
	d := newDesk(t)
	charge := effect.Effect[int, string]{Name: "charge", Call: func(context.Context, string, int) (string, error) { return "ch-1", nil }}
	planner, mailer := d.worker(d.Config("planner")), d.worker(d.Config("mailer"))
	consumer.HandleLong(planner, "tasks.planner.plan", func(ctx context.Context, task *consumer.LongTask[int]) (string, error) {
		_, memoErr := effect.Memo(ctx, "plan", func(context.Context) (string, error) { return "by train", nil })
		if _, err := charge.Do(ctx, "deposit", 100); err != nil || memoErr != nil || task.Attempt == 1 {
			return "", semel.Definite(errors.Join(err, memoErr, errors.New("no seat yet")))
		}
		task.Handoff("confirm", "tasks.mailer.confirm", 1)
		task.Emit("receipt", "tasks.mailer.receipt", 1)
		task.Emit("booked", "events.booked", 1)
		return "booked", nil
	})
	consumer.Handle(mailer, "tasks.mailer.*", func(context.Context, pgx.Tx, *consumer.Task[int]) (string, error) { return "mailed", nil })
	stop := d.Run(t.Context(), planner)
	d.Run(t.Context(), mailer)
	submit := func() {
		d.must(consumer.Submit(semel.WithScope(t.Context(), "acme"), d.JS, "tasks.planner.plan", "trip", 1))
	}
	submit()
	d.await(3, `SELECT count(*) FROM semel.task_keys WHERE outcome = 'done'`)
	d.await(3, `SELECT count(*) FROM semel.relay_sent`)
	submit()
	d.await(1, `SELECT count(*) FROM semel.task_keys WHERE duplicates > 0 AND consumer = 'planner' AND last_seen > finished_at + '1 ms'`)

	timeline, err := d.Inspect(t.Context(), "acme", "trip")
	d.must(err)
	var story string
	for _, e := range timeline.Events {
		story += fmt.Sprintf("%s: %s %s\n", e.Consumer, e.Summary, e.Detail)
	}
	rest := story
	for _, phrase := range []string{
		`planner: memo plan "by train"`, `charge deposit is done after 1 call "ch-1"`, "parked as retrying (failed) after attempt 1 no seat yet",
		`planner: done on attempt 2 "booked"`, "sent tasks.mailer.confirm, stored in TASKS", `mailer: done "mailed"`, "planner: absorbed",
	} {
		var found bool
		if _, rest, found = strings.Cut(rest, phrase); !found {
			t.Fatalf("the story lacks %q, or has it too early:\n%s", phrase, story)
		}
	}
	if c := timeline.Children; len(c) != 2 || c[0].Consumer != "mailer" || c[0].State != "done" || c[1].Subject != "events.booked" || timeline.Parent != "" {
		t.Fatalf("the parent is %q and the children are %+v", timeline.Parent, c)
	}
	child, err := d.Inspect(t.Context(), "acme", timeline.Children[0].Key)
	d.must(err)
	if child.Parent != "trip" || child.Root != "trip" || len(child.Messages) != 1 || len(child.Children) != 0 {
		t.Errorf("the child's timeline is %+v", child)
	}
	elsewhere, err := d.Inspect(t.Context(), "", "trip")
	d.must(err)
	if len(elsewhere.Events)+len(elsewhere.Children) != 0 || fmt.Sprint(elsewhere.OtherScopes) != "[acme]" {
		t.Errorf("in another scope the timeline is %+v", elsewhere)
	}

	stop()
	minutes, err := d.Activity(t.Context(), "planner", time.Hour)
	d.must(err)
	var done int64
	for _, m := range minutes {
		done += m.Done
	}
	if len(minutes) != 60 || done != 1 {
		t.Errorf("%d minutes with %d done, want 60 with 1", len(minutes), done)
	}
}

func TestStatusCountsWhatWaits(t *testing.T) {
	d := newDesk(t)
	d.Park("effect_paused")
	d.Park("no_stream")
	_, stop := d.deadTasks(3)
	stop()
	d.submit("tasks.shop.even", "waiting")
	d.Exec(`UPDATE semel.task_pending SET created_at = now() - interval '2 h' WHERE key = 'k1'`)
	var status *admin.Status
	testenv.Eventually(t, "the acks to land", func() bool {
		var err error
		status, err = d.Status(t.Context())
		d.must(err)
		return *status.Consumers[2].Backlog == 1
	})
	if shop := status.Consumers[2]; shop.Dead.Count != 3 || status.At.Sub(shop.Dead.Oldest).Round(time.Hour) != 2*time.Hour {
		t.Errorf("the shop is %+v", shop)
	}
	if c := status.Consumers[0]; c.Held.Count != 1 || c.Retrying.Count != 1 || len(status.Paused) != 1 || status.Outbox.Stuck.Count != 1 || status.Outbox.Unsent.Count != 1 {
		t.Errorf("the status is %+v", status)
	}
	var groups []string
	for _, g := range status.Attention {
		groups = append(groups, fmt.Sprintf("%d %s %s %t", g.Count, g.Kind, g.Reason, g.NeedsPerson))
	}
	const want = "1 effect effect_unknown true, 1 task effect_unknown true, 1 message no_stream true, 3 task permanent true, 1 task effect_paused false"
	if got := strings.Join(groups, ", "); got != want {
		t.Errorf("the groups are\n%s, want\n%s", got, want)
	}

	d.do(admin.Request{Action: admin.Redrive, Filter: admin.Filter{Reason: "effect_unknown"}}, 1, 0)
	status, err := d.Status(t.Context())
	d.must(err)
	if i := slices.IndexFunc(status.Attention, func(g admin.Group) bool { return g.Kind == admin.KindEffect }); status.Attention[i].NeedsPerson {
		t.Error("an unknown effect needs a person while its task is retrying")
	}
}

func allPages[T any](d desk, read func(context.Context, admin.Filter, admin.Page) (admin.List[T], error), key func(T) string) (keys map[string]int) {
	keys = map[string]int{}
	for page := (admin.Page{Limit: 4}); ; {
		list, err := read(d.t.Context(), admin.Filter{Consumer: "shop"}, page)
		d.must(err)
		for _, item := range list.Items {
			if keys[key(item)]++; keys[key(item)] > 1 {
				d.t.Fatalf("%s is listed twice", key(item))
			}
		}
		if page.After = list.Next; page.After == "" {
			return keys
		}
	}
}

// A pooler in transaction mode may need the modes that prepare nothing.
func TestPagingAndActingInEachQueryMode(t *testing.T) {
	t.Parallel()
	for _, mode := range []pgx.QueryExecMode{pgx.QueryExecModeCacheStatement, pgx.QueryExecModeExec, pgx.QueryExecModeSimpleProtocol} {
		t.Run(mode.String(), func(t *testing.T) {
			d := newDesk(t)
			config, err := pgxpool.ParseConfig(d.DatabaseURL)
			d.must(err)
			config.ConnConfig.DefaultQueryExecMode = mode
			pool, err := pgxpool.NewWithConfig(t.Context(), config)
			d.must(err)
			defer pool.Close()
			d.Admin, err = admin.New(admin.Config{Pool: pool, JetStream: d.JS})
			d.must(err)

			_, stop := d.deadTasks(12)
			stop()
			d.Exec(`UPDATE semel.task_pending SET created_at = now() WHERE subject LIKE '%odd'`) // A page ends among equals.
			if keys := allPages(d, d.Tasks, func(t admin.Task) string { return t.Key }); len(keys) != 12 {
				t.Errorf("the tasks are %v", keys)
			}
			d.do(onKey(admin.Redrive, "k0"), 1, 0)
			d.Exec(`DELETE FROM semel.admin_audit`)
			d.do(admin.Request{Action: admin.Discard, Filter: admin.Filter{Scope: new(""), Since: time.Now().Add(-time.Hour)}}, 12, 0)
			if keys := allPages(d, d.Audit, func(e admin.AuditEntry) string { return e.Key }); len(keys) != 12 {
				t.Errorf("the audit has %v", keys)
			}
			d.do(found(d.Park("effect_unknown").Key), 1, 0)
			d.send(0, 1)
			d.must(d.JS.DeleteStream(t.Context(), "EVENTS"))
			d.do(republishAll, 1, 0)
			_, statusErr := d.Status(t.Context())
			_, inspectErr := d.Inspect(t.Context(), "", "k0")
			_, activityErr := d.Activity(t.Context(), "", time.Hour)
			_, doctorErr := d.Doctor(t.Context())
			d.must(errors.Join(statusErr, inspectErr, activityErr, doctorErr))
			for _, page := range []admin.Page{{After: "1_x"}, {Limit: -1}, {Limit: 1001}} {
				if _, err := d.Tasks(t.Context(), admin.Filter{}, page); !errors.Is(err, admin.ErrInvalid) {
					t.Errorf("the page %+v gave %v", page, err)
				}
			}
		})
	}
}

func TestDataKeepsEveryByteInJSON(t *testing.T) {
	for data, want := range map[string]string{`{"a":1}`: `"{\"a\":1}"`, "\xff\x00": `{"base64":"/wA="}`} {
		encoded, err := json.Marshal(admin.Data(data))
		var back admin.Data
		if err = errors.Join(err, json.Unmarshal(encoded, &back)); err != nil || string(encoded) != want || string(back) != data {
			t.Errorf("%q became %s and then %q: %v", data, encoded, back, err)
		}
	}
}
