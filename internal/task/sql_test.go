package task

import (
	"fmt"
	"maps"
	"reflect"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgtype"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/journal"
	"github.com/semel/semel/internal/message"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
	"github.com/semel/semel/internal/testing/testenv"
)

// tables is a migrated database, on which a test runs single statements.
type tables struct {
	*testenv.Env
	t *testing.T
}

func newTables(t *testing.T) tables {
	t.Parallel()
	return tables{testenv.NewMigrated(t), t}
}

func (r tables) do(fill func(*pg.Batch)) {
	r.t.Helper()
	testenv.Must(r.t, r.DB().Do(r.t.Context(), fill))
}

func (r tables) claim(claims ...*Claim) {
	r.t.Helper()
	r.do(func(b *pg.Batch) { claimKeys(b, "shop", claims, false) })
}

// lease claims a key and commits a lease on it, which has already lapsed.
func (r tables) lease(key string) schema.Lease {
	r.t.Helper()
	c := claimOf(key, "")
	r.claim(c)
	row := runningRow(c)
	r.do(func(b *pg.Batch) { writePending(b, "shop", row) })
	return schema.Lease{ID: row.ID, Token: row.Token}
}

func claimOf(key, content string) *Claim {
	id := semel.Identity{Key: key}
	return &Claim{ID: schema.TaskID("shop", id), Identity: id, Fingerprint: []byte(content), Copies: 1}
}

func runningRow(c *Claim) *PendingWrite {
	return &PendingWrite{Pending: &Pending{ID: c.ID, Key: c.Identity.Key, State: schema.Running, Token: pg.NewToken()}}
}

var testSettings = TaskSettings{Idle: time.Minute, ClaimWait: time.Second}

func TestClaimAnswersForEachKey(t *testing.T) {
	r := newTables(t)
	done, large := claimOf("done", "a"), claimOf("large", "a")
	r.claim(done, large, claimOf("other", "a"))
	r.do(func(b *pg.Batch) {
		queueFinishes(b, []Finish{{ID: done.ID, Ending: schema.Done, Result: []byte("1")}, {ID: large.ID, Ending: schema.Done, Result: make([]byte, pg.MaxSharedCommit)}})
	})
	fresh, other := claimOf("fresh", "a"), claimOf("other", "b")
	done.Copies, fresh.Copies, fresh.StoredAt = 2, 3, time.Now().Add(time.Hour)
	r.claim(other, fresh, large, done)
	for c, want := range map[*Claim]Claim{
		fresh: {Fresh: true},
		done:  {Ending: schema.Done, Result: []byte("1")},
		large: {Ending: schema.Done, LeftOut: true},
		other: {Differs: true},
	} {
		if got := (Claim{Fresh: c.Fresh, Differs: c.Differs, Ending: c.Ending, Result: c.Result, LeftOut: c.LeftOut}); !reflect.DeepEqual(got, want) {
			t.Errorf("%s: got %+v, want %+v", c.Identity.Key, got, want)
		}
	}
	r.WantRows(`SELECT key || ' ' || duplicates FROM semel.task_keys ORDER BY key`, "done 2", "fresh 2", "large 1", "other 0")
	// A key is never younger than its message, whatever the broker's clock says.
	r.WantRows(`SELECT key FROM semel.task_keys WHERE last_seen > now()`, "fresh")
}

func TestClosingFailsOnceTheHandlerHasEndedTheTransaction(t *testing.T) {
	r := newTables(t)
	ctx, db := t.Context(), r.DB()
	r.Exec(openLog)
	for messages := range 3 {
		c := claimOf(fmt.Sprint(messages), "")
		tx, err := db.Begin(ctx, quickClaim(db, testSettings, "shop", c, new(pgtype.Timestamptz)))
		testenv.Must(t, err)
		_, err = tx.Pgx().Exec(ctx, `COMMIT; BEGIN`)
		if err == nil {
			err = tx.Commit(ctx, quickClosing(db, Finish{ID: c.ID, Ending: schema.Done}, outgoing(messages)))
		}
		tx.End(ctx)
		if pg.Code(err) != pg.CodeTxEnded {
			t.Errorf("with %d messages: %v", messages, err)
		}
	}
	r.WantRows(`SELECT key FROM semel.task_keys WHERE outcome IS NOT NULL UNION ALL SELECT subject FROM semel.relay_unsent`)
}

const openLog = `INSERT INTO semel.relay_logs (id, due_at) VALUES (1, now()) ON CONFLICT DO NOTHING`

var lastLogged atomic.Int64

// outgoing is messages for the log 1, which openLog opens.
func outgoing(n int) (rows []*message.Outgoing) {
	for range n {
		rows = append(rows, &message.Outgoing{ID: message.NewMessageID(), Place: message.LogPlace{Log: 1, N: 10_000 + lastLogged.Add(1)}})
	}
	return rows
}

func TestPendingRowIsWrittenOnlyOverItsLeaseAndKeepsItsMessage(t *testing.T) {
	r := newTables(t)
	write := func(over pg.ID, state schema.State, subject string, want bool, stored string) pg.ID {
		t.Helper()
		row := runningRow(claimOf("k", ""))
		row.Over, row.State, row.Request, row.Message.Subject = over, state, subject == "", subject
		r.do(func(b *pg.Batch) { writePending(b, "shop", row) })
		if row.Written != want {
			t.Errorf("%s %q: written is %v", state, subject, row.Written)
		}
		r.WantRows(`SELECT concat_ws(' ', state, nullif(subject, ''), CASE WHEN due_at IS NOT NULL THEN 'due' END) FROM semel.task_pending`, stored)
		return row.Token
	}
	request := write(pg.ID{}, schema.Running, "", true, "running due")
	write(pg.ID{}, schema.Dead, "unleased", false, "running due")
	takeover := write(request, schema.Running, "first", true, "running first due")
	write(request, schema.Dead, "stale", false, "running first due")
	write(takeover, schema.Held, "second", true, "held first")
}

func TestRenewalTellsLostFromCancelledAndPassesOverALockedRow(t *testing.T) {
	r := newTables(t)
	held, locked, cancelled, taken, ended := r.lease("held"), r.lease("locked"), r.lease("cancelled"), r.lease("taken"), r.lease("ended")
	r.Exec(`UPDATE semel.task_keys SET cancelled = 'why' WHERE key = 'cancelled'; UPDATE semel.task_pending SET token = id WHERE key = 'taken'`)
	r.do(func(b *pg.Batch) { endLeases(b, ended) })
	b := r.DB().OwnBatch(time.Minute)
	readPending(b, []pg.ID{locked.ID}, true, map[pg.ID]*Pending{})
	tx, err := r.DB().Begin(t.Context(), b)
	testenv.Must(t, err)
	defer tx.End(t.Context())

	got, err := RenewLeases(t.Context(), r.DB(), []schema.Lease{held, locked, cancelled, taken, ended}, time.Hour)
	if want := (map[schema.Lease]bool{cancelled: false, taken: true, ended: true}); err != nil || !maps.Equal(got, want) {
		t.Errorf("got %v, %v; want %v", got, err, want)
	}
	r.WantRows(`SELECT key FROM semel.task_pending WHERE due_at > now() ORDER BY key`, "cancelled", "held")
}

func TestStaleHolderChangesNothing(t *testing.T) {
	r := newTables(t)
	ctx, db := t.Context(), r.DB()
	held, stale := r.lease("held"), schema.Lease{ID: r.lease("taken").ID, Token: pg.NewToken()}
	if err := db.Do(ctx, func(b *pg.Batch) { endLeases(b, held, stale) }); pg.Code(err) != pg.CodeLeaseLost {
		t.Errorf("ending its lease: %v", err)
	}
	if charged, err := chargeCrash(ctx, db, stale, 1, 1); err != nil || charged {
		t.Errorf("charging a crash: %v, %v", charged, err)
	}
	r.do(func(b *pg.Batch) {
		Release(b, &Pending{ID: stale.ID, Token: stale.Token, Progress: Progress{Crashes: 1}}, 0)
	})
	r.WantRows(`SELECT state || ' ' || crashes FROM semel.task_pending`, "running 0", "running 0")
}

func TestCancelReachesUnfinishedKeysAndThoseYetToCome(t *testing.T) {
	r := newTables(t)
	ctx := t.Context()
	testenv.Must(t, Enrol(ctx, r.DB(), "shop", false))
	testenv.Must(t, Enrol(ctx, r.DB(), "mail", false))
	r.lease("running")
	r.do(func(b *pg.Batch) { claimKeys(b, "shop", []*Claim{claimOf("done", "")}, true) })
	cancel := func(key, reason string, want journal.Receipt) {
		t.Helper()
		testenv.Must(t, r.DB().In(ctx, nil, func(g pg.Guest) error {
			got, _, err := Cancel(ctx, g, "", key, reason, SpareNone)
			if got != want {
				t.Errorf("the receipt for %s is %q, want %q", key, got, want)
			}
			return err
		}))
	}
	cancel("done", "first", journal.ReceiptLate)
	cancel("running", "first", journal.ReceiptDelivered)
	cancel("early", "first", journal.ReceiptStored)
	cancel("early", "second", journal.ReceiptDuplicate)
	testenv.Must(t, Enrol(ctx, r.DB(), "new", false))
	r.WantRows(`SELECT concat_ws(' ', key, consumer, outcome, cancelled) FROM semel.task_keys ORDER BY key, consumer`, "done shop done",
		"early mail early_cancel first", "early new early_cancel first", "early shop early_cancel first", "running mail early_cancel first", "running new early_cancel first",
		"running shop first")
	r.WantRows(`SELECT k.key || ' ' || w.consumer FROM semel.journal_wakeups w JOIN semel.task_keys k ON k.id = w.task`, "running shop")

	// Version 2 stored an early cancel as an abandoned key that had not finished.
	for _, outcome := range []string{"early_cancel", "abandoned"} {
		r.Exec(`UPDATE semel.task_keys SET outcome = $1 WHERE key = 'early'`, outcome)
		c := claimOf("early", "a")
		if r.claim(c); !c.Placeholder || c.Cancelled != "first" || c.Ending != "" || c.Differs {
			t.Errorf("the claim of a key stored as %s is %+v", outcome, c)
		}
	}
}

func TestTasksReadFewRowsOfFullTables(t *testing.T) {
	t.Parallel()
	testenv.WantBoundedReads(t, testenv.Backlog, 100, func(t *testing.T, db *pg.DB, step testenv.Step) {
		ctx, watermark := t.Context(), new(pgtype.Timestamptz)
		transact := func(name string, opening, closing *pg.Batch) {
			t.Helper()
			tx, err := db.Begin(ctx, opening)
			testenv.Must(t, err)
			defer tx.End(ctx)
			step("the claim for "+name, nil)
			step(name, tx.Commit(ctx, closing))
		}
		step("opening a log", db.Do(ctx, func(b *pg.Batch) { b.Queue(openLog) }))
		for messages := range 3 {
			c := claimOf(pg.NewToken().String(), "")
			transact(fmt.Sprint("a short task with ", messages, " messages"), quickClaim(db, testSettings, "shop", c, watermark),
				quickClosing(db, Finish{ID: c.ID, Ending: schema.Done}, outgoing(messages)))
		}
		for _, n := range []int{1, 3} {
			var claims []*Claim
			var rows []*PendingWrite
			for range n {
				c := claimOf(pg.NewToken().String(), "")
				claims, rows = append(claims, c), append(rows, runningRow(c))
			}
			leases := pg.ColumnOf(rows, func(p *PendingWrite) schema.Lease { return schema.Lease{ID: p.ID, Token: p.Token} })
			opening := func() *pg.Batch {
				b := taskBatch(db, testSettings)
				claimKeys(b, "shop", claims, false)
				readPending(b, pg.ColumnOf(claims, func(c *Claim) pg.ID { return c.ID }), true, map[pg.ID]*Pending{})
				endClaim(b, "shop", 0, false, watermark)
				return b
			}
			each := func(name string, b *pg.Batch, fill func(*pg.Batch)) {
				t.Helper()
				fill(b)
				transact(fmt.Sprint(name, " of ", n), opening(), b)
			}
			each("the leases", db.ByIndex(), func(b *pg.Batch) { writePending(b, "shop", rows...) })
			_, err := RenewLeases(ctx, db, leases, time.Minute)
			step(fmt.Sprint("the renewal of ", n), err)
			each("the finish", closing(db), func(b *pg.Batch) {
				queueFinishes(b, pg.ColumnOf(claims, func(c *Claim) Finish { return Finish{ID: c.ID, Ending: schema.Done} }))
			})
			each("the answers to the parents", closing(db), func(b *pg.Batch) {
				journal.SettleAnswers(b, pg.ColumnOf(claims, func(c *Claim) journal.Answer { return journal.ChildEnding(c.Identity, schema.Done, nil, "") }))
			})
			each("the answers for the repeats", closing(db), func(b *pg.Batch) {
				journal.AnswerRepeats(b, pg.ColumnOf(claims, func(c *Claim) journal.Repeat { return journal.Repeat{Child: c.Identity, Task: c.ID} }))
			})
			each("the end of the leases", closing(db), func(b *pg.Batch) {
				journal.RequireSettled(b, pg.ColumnOf(claims, func(c *Claim) journal.Holder {
					return journal.Holder{Lease: schema.Lease{ID: c.ID}, Consumer: "shop", Identity: c.Identity}
				}))
				endLeases(b, leases...)
			})
		}
	})
}
