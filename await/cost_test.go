package await_test

import (
	"context"
	"flag"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/admin"
	"github.com/semel/semel/await"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/internal/testing/wirefault"
	"github.com/semel/semel/tasks"
)

var turns = flag.Int("turns", 50, "the length of the conversation whose cost is counted")

// conversation answers each message with reply, until it is told "bye". It returns its last run's answers.
func conversation(reply func() string) handler {
	return func(ctx context.Context, _ *job) (string, error) {
		var answers []string
		for turn := 1; ; turn++ {
			said, err := await.Next[string](ctx, "chat", 0)
			if err != nil || said == "bye" {
				return strings.Join(answers, " "), err
			}
			answer, err := effect.Memo(ctx, fmt.Sprint("answer ", turn), func(context.Context) (string, error) {
				return reply(), nil
			})
			if err != nil {
				return "", err
			}
			answers = append(answers, answer[:min(len(answer), 8)])
		}
	}
}

// The cost is counted in bytes and transactions, which do not depend on the machine.
func TestConversationReadsEachTurnOnce(t *testing.T) {
	const answerSize, transactionsPerTurn = 20_000, 25
	r := newRig(t)
	wire, err := wirefault.StartPostgres(r.DatabaseURL)
	must(t, err)
	t.Cleanup(wire.Close)
	pool := testenv.Pool(t, wire.URL())
	r.run(r.worker(conversation(func() string { return strings.Repeat("a", answerSize) }),
		func(cfg *consumer.Config) { cfg.Pool, cfg.Lease = pool, time.Minute }))
	r.submit("k", 0)
	r.waitNext(1)
	began, before := time.Now(), wire.Stats().ToClient
	wire.TakeTraffic()
	for turn := 1; turn <= *turns; turn++ {
		r.send("k", fmt.Sprint(turn), "go on", tasks.Delivered)
		r.waitNext(turn + 1)
	}
	read, transactions := wire.Stats().ToClient-before, wire.TakeTraffic().Transactions
	t.Logf("%d turns: %d bytes read, %d transactions, %s", *turns, read, transactions, time.Since(began))
	idle := int64(20 * time.Since(began).Seconds()) // A worker also polls.
	looks := 5*idle + int64(*turns)                 // Its lookout asks every 10 ms, and after each Send.
	if read > int64(2*answerSize**turns)+1000*idle+200*looks || transactions > int64(transactionsPerTurn**turns)+idle+looks {
		t.Errorf("%d turns of %d bytes read %d bytes in %d transactions", *turns, answerSize, read, transactions)
	}
}

func TestAKeptJournalFollowsEveryKindOfChange(t *testing.T) {
	r := newRig(t)
	var asked atomic.Int32
	r.run(r.worker(conversation(func() string { return fmt.Sprint("a", asked.Add(1)) })))
	r.submit("k", 0)
	turn := 0
	talk := func(times int) {
		for range times {
			turn++
			r.waitNext(turn)
			r.send("k", fmt.Sprint(turn), "go on", tasks.Delivered)
		}
		r.waitNext(turn + 1)
	}
	talk(4)
	const change = `UPDATE semel.journal_memos SET value = $2 WHERE name = $1`
	late := r.begin(pgx.ReadCommitted) // It commits after newer transactions have been read.
	_, err := late.Exec(t.Context(), change, "answer 1", []byte(`"late"`))
	must(t, err)
	talk(2)
	must(t, late.Commit(t.Context()))
	talk(1)
	r.Exec(`DELETE FROM semel.journal_memos WHERE name = 'answer 2'`)
	talk(1)
	r.Exec(change, "answer 3", []byte(`"changed"`))
	r.send("k", "last", "bye", tasks.Delivered)
	r.wantResult("k", "late a8 changed a4 a5 a6 a7 a9")
}

func TestAJournalTooLargeForOneReadIsReplayedWhole(t *testing.T) {
	const memos, size = 24, 900_000
	r := newRig(t)
	var asked atomic.Int32
	r.run(r.worker(func(ctx context.Context, _ *job) (string, error) {
		total := 0
		for i := range memos {
			page, err := effect.Memo(ctx, fmt.Sprint("page ", i), func(context.Context) (string, error) {
				asked.Add(1)
				return strings.Repeat("p", size), nil
			})
			if err != nil {
				return "", err
			}
			total += len(page)
		}
		for _, name := range []string{"first", "second", "third"} {
			if err := await.Sleep(ctx, name, 30*time.Millisecond); err != nil {
				return "", err
			}
		}
		return fmt.Sprint(total), nil
	}, func(cfg *consumer.Config) { cfg.Lease = time.Minute }))
	r.submit("k", 0)
	r.wantResult("k", fmt.Sprint(memos*size))
	wantEqual(t, "pages that were fetched", asked.Load(), memos)
}

func TestInspectTimesAFinishedTasksMemoAndItsStayInTheQueue(t *testing.T) {
	const took = 50 * time.Millisecond
	r := newRig(t)
	r.submit("k", 0)
	time.Sleep(took) // It is the stay that is measured.
	r.run(r.worker(func(ctx context.Context, _ *job) (string, error) {
		return effect.Memo(ctx, "plan", func(context.Context) (string, error) { time.Sleep(took); return "done", nil })
	}))
	r.wantResult("k", "done")
	operator, err := admin.New(admin.Config{Pool: r.Pool})
	must(t, err)
	timeline, err := operator.Inspect(t.Context(), "", "k")
	must(t, err)
	for _, summary := range []string{"left the queue", "memo plan"} {
		if !slices.ContainsFunc(timeline.Events, func(e admin.Event) bool { return e.Summary == summary && e.Seconds >= took.Seconds() }) {
			t.Errorf("%q has no time: %+v", summary, timeline.Events)
		}
	}
}
