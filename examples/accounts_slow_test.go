//go:build slow || deployment

package examples_test

import (
	"encoding/json"
	"fmt"
	"testing"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/semel/semel/admin"
	"github.com/semel/semel/internal/testing/testenv"
)

// bank is a fleet of accounts.
type bank struct{ *fleet }

// inBankModes starts copies of the example, and runs test once their table is there.
func inBankModes(t *testing.T, copies int, test func(*testing.T, bank)) {
	t.Parallel()
	for _, mode := range []string{"each", "group"} {
		t.Run(mode, func(t *testing.T) {
			t.Parallel()
			b := bank{newFleet(t, testenv.New(t), "accounts", "-mode", mode, "-lease", "2s")}
			b.options.Env = append(b.options.Env, "DATABASE_URL="+b.DatabaseURL+"&pool_max_conns=6")
			b.start(copies)
			b.awaitReady("accounts")
			test(t, b)
			b.drain()
		})
	}
}

func (b bank) beforeInsert(statement string) {
	b.Exec(`CREATE FUNCTION before_insert() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN ` + statement + `; RETURN NEW; END $$;
		CREATE TRIGGER before_insert BEFORE INSERT ON postings FOR EACH ROW EXECUTE FUNCTION before_insert()`)
}

// post sends a posting without waiting for the stream. One connection keeps their order.
func (b bank) post(scope, account string, n int) {
	_, err := b.JS.PublishMsgAsync(&nats.Msg{
		Subject: "tasks.accounts.post",
		Header:  nats.Header{"Idempotency-Key": {fmt.Sprint(account, "-", n)}, "Semel-Scope": {scope}},
		Data:    fmt.Appendf(nil, `{"account":%q,"n":%d,"cents":100}`, account, n),
	})
	must(b.t, err)
}

func (b bank) postings() int { return b.Count(`SELECT count(*) FROM postings`) }

func TestAccountsKeepTheirOrderThroughKillsPausesDuplicatesAndFailures(t *testing.T) {
	inBankModes(t, 3, func(t *testing.T, b bank) {
		const accounts, waves, perWave = 20, 3, 20
		b.beforeInsert(`IF random() < 0.01 THEN RAISE check_violation; END IF`)
		operator, err := admin.New(admin.Config{Pool: b.Pool})
		must(t, err)
		pauses := [waves]admin.PauseRequest{
			{Consumer: "accounts", Scope: "bank", Actor: "test"}, {Consumer: "accounts", Actor: "test"},
			{Consumer: "accounts", Subject: "tasks.accounts.post", Actor: "test"},
		}
		for n := range waves * perWave {
			for account := range accounts {
				b.post("bank", fmt.Sprint("a", account), n)
			}
			b.post("bank", fmt.Sprint("a", n%accounts), n)
			b.post("bank", fmt.Sprint("a", n%accounts), n/2)
			if n%perWave == perWave-1 {
				b.await("the wave to be under way", func() bool { return b.postings() > (n+1-perWave)*accounts })
				pause := pauses[n/perWave]
				_, err := operator.Pause(t.Context(), pause)
				must(t, err)
				b.kill(1)
				b.start(1)
				if n/perWave == 0 { // Once, it lasts until every copy must have heeded it.
					time.Sleep(2 * time.Second)
				}
				_, err = operator.Resume(t.Context(), pause)
				must(t, err)
			}
		}
		const total = accounts * waves * perWave
		b.await("every posting", func() bool { return b.postings() >= total })
		b.awaitIdle("accounts")
		misplaced := b.column(`SELECT account || '-' || n FROM (
			SELECT *, row_number() OVER (PARTITION BY account ORDER BY position) - 1 AS place FROM postings) p WHERE n <> place`)
		if len(misplaced) > 0 {
			t.Errorf("these postings are out of place: %v", misplaced)
		}
		if b.Count(`SELECT count(*) FROM semel.task_attempts WHERE reason = 'failed'`) == 0 && b.Count(`SELECT max(position) FROM postings`) == total {
			t.Error("no insert failed")
		}
		events, next := b.Messages("EVENTS"), map[string]int{}
		for _, msg := range events {
			var event struct {
				Account string
				N       int
			}
			must(t, json.Unmarshal(msg.Data, &event))
			if event.N != next[event.Account] || msg.Subject != "events.accounts.posted" {
				t.Fatalf("got %s %s, and number %d is next", msg.Subject, msg.Data, next[event.Account])
			}
			next[event.Account]++
		}
		if len(events) != total {
			t.Errorf("got %d events, want %d", len(events), total)
		}
	})
}

func TestOneTenantsBacklogDoesNotHoldUpAnother(t *testing.T) {
	inBankModes(t, 1, func(t *testing.T, b bank) {
		// No posting ends until all are queued. Otherwise the position would depend on how
		// many groups are taken before the worker has even seen the small tenant.
		b.beforeInsert(`WHILE (SELECT last_value <= 5001 FROM semel.queued_positions) LOOP PERFORM pg_sleep(0.05); END LOOP;
			PERFORM pg_sleep(0.05)`)
		for i := range 5000 {
			b.post("large", fmt.Sprint("a", i%1000), i/1000)
			if i%1000 == 0 {
				<-b.JS.PublishAsyncComplete()
			}
		}
		b.post("small", "mine", 0)
		b.await("the small tenant's posting", func() bool { return b.Count(`SELECT count(*) FROM postings WHERE account = 'mine'`) == 1 })
		position := b.Count(`SELECT position FROM postings WHERE account = 'mine'`)
		t.Logf("it ran as number %d", position)
		if position >= 500 {
			t.Errorf("%d of the large tenant's postings ran first", position-1)
		}
	})
}
