package queue

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
	"github.com/semel/semel/internal/schema/pause"
	"github.com/semel/semel/internal/testing/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

var must = testenv.Must

const everything = 1 << 40

// rig drives the queue's statements by hand. A task is written "key" or "scope/key".
// Its key is its subject too, and the part before "-" is its ordering key.
type rig struct {
	*testenv.Env
	t *testing.T
	q *store
	// sequences numbers the tasks as they are first mentioned.
	sequences map[string]uint64
	storedAt  time.Time
	turns     turns
	cursors   dueCursors
}

func newRig(t *testing.T) *rig {
	r := &rig{Env: testenv.NewMigrated(t), t: t, sequences: map[string]uint64{}, storedAt: time.Now().Truncate(time.Microsecond)}
	db, err := pg.New(r.Pool, "")
	must(t, err)
	r.q = &store{db: db, consumer: "orders", lease: time.Hour, subjects: ".", orphaned: time.Hour, pauses: pause.NewView(db, "orders")}
	_, err = r.q.SayOrdered(t.Context(), time.Hour)
	must(t, err)
	return r
}

func (r *rig) incoming(name string) *incomingTask {
	if r.sequences[name] == 0 {
		r.sequences[name] = uint64(len(r.sequences) + 1)
	}
	id := semel.Identity{Key: name}
	if scope, key, scoped := strings.Cut(name, "/"); scoped {
		id = semel.Identity{Scope: scope, Key: key}
	}
	orderingKey, _, _ := strings.Cut(id.Key, "-")
	return &incomingTask{Consumer: "orders", Identity: id, OrderingKey: orderingKey, Ordered: true, Route: "work",
		Message: &schema.Message{Subject: id.Key, Stream: "TASKS", Sequence: r.sequences[name], StoredAt: r.storedAt}}
}

func (r *rig) copy(names ...string) {
	r.t.Helper()
	_, err := r.q.Copy(r.t.Context(), pg.ColumnOf(names, r.incoming))
	must(r.t, err)
}

func (r *rig) place(upTo uint64) int {
	r.t.Helper()
	placed, err := r.q.Place(r.t.Context(), horizon{Sequence: upTo})
	must(r.t, err)
	r.turns.add(placed.Due...)
	return placed.Messages
}

func (r *rig) add(names ...string) {
	r.t.Helper()
	r.copy(names...)
	for r.place(everything) > 0 {
		continue
	}
}

func (r *rig) exchange(room int, returned ...*outcome) []*head {
	r.t.Helper()
	x := &exchange{Returned: returned, Vacancies: true, Shares: r.turns.deal(room, r.q.caps)}
	must(r.t, r.q.Exchange(r.t.Context(), x))
	r.turns.add(x.Promoted...)
	r.turns.settle(x.Shares)
	r.turns.endRest()
	return x.Taken
}

// wantTaken searches, takes up to ten heads, and compares them and their followers.
func (r *rig) wantTaken(want string) []*head {
	r.t.Helper()
	r.exchange(0)
	news, err := r.q.Search(r.t.Context(), &r.cursors, nil)
	must(r.t, err)
	r.turns.add(news.Turns...)
	return r.wantHeads(r.exchange(10), want)
}

func (r *rig) wantHeads(heads []*head, want string) []*head {
	r.t.Helper()
	for _, h := range heads {
		h.Depth = 10
	}
	if len(heads) > 0 {
		must(r.t, r.q.Read(r.t.Context(), heads))
	}
	got := strings.Join(pg.ColumnOf(heads, func(h *head) string {
		return strings.Join(append([]string{h.Message.Subject}, pg.ColumnOf(h.Followers, func(f *follower) string { return f.Message.Subject })...), " ")
	}), " | ")
	if got != want {
		r.t.Fatalf("took %q, want %q", got, want)
	}
	return heads
}

// ended is the outcome of a head whose own task has ended.
func ended(h *head) *outcome { return &outcome{Head: h, Stored: []pg.ID{h.ID}} }

// become leaves a task's row as the engine does when the task takes a lease or is parked.
func (r *rig) become(name, state string) {
	r.Exec(`UPDATE semel.task_pending SET id = $1, aside = false, state = $3, token = CASE WHEN $3 = 'running' THEN token END,
		due_at = now() + interval '1 hour' WHERE key = $2`, schema.TaskID("orders", semel.Identity{Key: name}).Arg(), name, state)
	r.Exec(r.q.db.SQL(schema.LeaveVacancies(`(SELECT * FROM semel.task_pending WHERE key = $1 AND token IS NULL)`)), name)
}

func TestMessagesArePlacedOnceInStreamOrderAndUpToTheHorizon(t *testing.T) {
	r := newRig(t)
	r.sequences = map[string]uint64{"a-1": 1, "b-1": 2, "a-2": 3, "a-3": 4}
	r.copy("a-3", "a-2", "a-2")
	must(t, r.q.SkipPlaced(t.Context(), everything))
	r.copy("b-1", "a-1")
	if placed := r.place(3); placed != 3 {
		t.Fatalf("placed %d messages, want 3", placed)
	}
	r.copy("a-1") // Its ack was lost.
	r.place(3)
	r.wantTaken("a-1 a-2 | b-1")
	r.wantTaken("")
}

func TestScopesTakeTurnsWithinTheirCaps(t *testing.T) {
	r := newRig(t)
	r.q.caps = scopeCaps{"work": 2}
	r.add("x/a", "x/b", "x/c", "y/d", "y/e", "y/f", "z/g")
	first := r.wantHeads(r.exchange(2), "a | d")
	r.wantTaken("g | b | e")
	r.wantTaken("")
	r.wantHeads(r.exchange(10, ended(first[0])), "c")
}

func TestPrioritiesOfAScopeShareItsCap(t *testing.T) {
	r := newRig(t)
	r.q.caps = scopeCaps{"work": 2}
	r.add("a", "b", "c", "d")
	r.Exec(`UPDATE semel.task_pending SET priority = 1 WHERE key > 'b'`)
	r.wantTaken("c | d")
}

func TestLowerPrioritiesKeepTheirShare(t *testing.T) {
	var list turns
	for priority := range int32(3) {
		list.add(dueTurn{turn: turn{Priority: priority}})
	}
	got := map[int32]int{}
	for range 100 {
		shares := list.deal(1, nil)
		shares[0].Taken, shares[0].Next = 1, time.Now()
		got[shares[0].Priority]++
		list.settle(shares)
	}
	if want := map[int32]int{2: 90, 1: 5, 0: 5}; !maps.Equal(got, want) {
		t.Errorf("of 100 tasks the priorities got %v, want %v", got, want)
	}
}

func TestTrackThatIsGivenBackGoesOnFromItsFirstTaskThatHasNotEnded(t *testing.T) {
	r := newRig(t)
	r.add("a-1", "a-2", "b-1", "c-1")
	heads := r.wantTaken("a-1 a-2 | b-1 | c-1")
	r.exchange(0, ended(heads[0]), ended(heads[1]), &outcome{Head: heads[2], Release: true, Rest: time.Hour})
	r.wantTaken("a-2")
	r.WantRows(`SELECT key FROM semel.task_pending ORDER BY key`, "a-2", "c-1")
}

func TestLapsedLeaseIsCountedForTheWholeGroup(t *testing.T) {
	r := newRig(t)
	r.add("a-1", "a-2")
	lost := r.wantTaken("a-1 a-2")[0]
	r.Exec(`UPDATE semel.task_pending SET due_at = now() WHERE token IS NOT NULL`)
	r.wantTaken("a-1 a-2")
	r.WantRows(`SELECT key || ' ' || crashes FROM semel.task_pending ORDER BY key`, "a-1 2", "a-2 2")
	r.exchange(0, &outcome{Head: lost, Release: true}) // The copy that lost it cannot take it from the next.
	r.wantTaken("")
}

func TestParkedTaskBlocksItsTrackUntilItIsGone(t *testing.T) {
	r := newRig(t)
	r.add("a-1", "a-2")
	r.wantTaken("a-1 a-2")
	r.become("a-1", "retrying") // Its copy dies before it tells the queue.
	r.wantTaken("")
	r.Exec(`DELETE FROM semel.task_pending WHERE key = 'a-1'`)
	must(t, r.q.TookOver(t.Context(), 0))
	r.wantTaken("a-2")
}

func TestPromotionThatMeetsALockIsTriedAgain(t *testing.T) {
	r := newRig(t)
	r.add("a-1", "a-2", "a-3")
	first := r.wantTaken("a-1 a-2 a-3")[0]
	must(t, pgx.BeginFunc(t.Context(), r.Pool, func(tx pgx.Tx) error {
		_, err := tx.Exec(t.Context(), `DELETE FROM semel.task_pending WHERE key = 'a-2'`)
		r.exchange(0, ended(first))
		r.wantTaken("")
		return err
	}))
	r.wantTaken("a-3")
}

func TestDescendantWaitsUntilItsAncestorsRunIsOver(t *testing.T) {
	r := newRig(t)
	r.add("a-1", "a-2")
	r.wantTaken("a-1 a-2")
	r.become("a-1", "running")
	child := r.incoming("a-child")
	child.ancestors = []pg.ID{schema.TaskID("orders", semel.Identity{Key: "a-1"})}
	_, err := r.q.Copy(t.Context(), []*incomingTask{child})
	must(t, err)
	r.place(everything)
	r.wantTaken("")
	r.become("a-1", "retrying")
	head := r.wantTaken("a-child")[0]
	r.Exec(`UPDATE semel.task_pending SET due_at = now() WHERE key = 'a-1'`)
	r.wantTaken("")
	r.exchange(0, ended(head))
	r.wantTaken("a-1 a-2")
}

// wantCheap runs statements, and fails if they scan a table of the queue or read more than most index entries.
func (r *rig) wantCheap(what string, most int, fill func(*pg.Batch)) {
	r.t.Helper()
	var scans, entries [2]int
	count := func(b *pg.Batch, i int) {
		b.Queue(`SELECT sum(pg_stat_get_xact_numscans(oid)) FILTER (WHERE relkind = 'r'),
				sum(pg_stat_get_xact_tuples_returned(oid)) FILTER (WHERE relkind = 'i')
			FROM pg_class WHERE relname ~ 'queue|pending|vacancies'`).QueryRow(func(row pgx.Row) error { return row.Scan(&scans[i], &entries[i]) })
	}
	must(r.t, r.q.change(r.t.Context(), func(b *pg.Batch) {
		count(b, 0)
		fill(b)
		count(b, 1)
	}))
	scanned, read := scans[1]-scans[0], entries[1]-entries[0]
	r.t.Logf("%s read %d index entries", what, read)
	if scanned > 0 || read == 0 || read > most {
		r.t.Errorf("%s made %d sequential scans and read %d index entries, want none and 1 to %d", what, scanned, read, most)
	}
}

func names(format string, n int) (all []string) {
	for i := range n {
		all = append(all, fmt.Sprintf(format, i))
	}
	return all
}

// cheapSteps takes a few tasks through the queue, and checks the cost of each step.
func (r *rig) cheapSteps(format string) {
	r.t.Helper()
	const few, most = 10, 200
	must(r.t, r.q.SkipPlaced(r.t.Context(), uint64(len(r.sequences)+1)))
	since, err := r.q.db.Now(r.t.Context())
	must(r.t, err)
	r.copy(names(format, few)...)
	r.wantCheap("placing", most, func(b *pg.Batch) { b.Queue(place, r.q.placeArgs(horizon{Sequence: everything})...) })
	x := &exchange{Shares: []*share{{dueTurn: dueTurn{turn{Filed: true, Scope: "x", Route: "work"}, since}, Tasks: few, Cap: 10_000}}}
	r.wantCheap("taking", most, func(b *pg.Batch) { r.q.take(b, x) })
	if len(x.Taken) != few {
		r.t.Fatalf("took %d tasks, want %d", len(x.Taken), few)
	}
	for _, h := range x.Taken {
		h.Depth = few
	}
	r.wantCheap("reading", most, func(b *pg.Batch) {
		readHeads.Queue(b, x.Taken, x.Taken[0].Token.Arg(), MaxBytes)
		readFollowers.Queue(b, x.Taken, x.Taken[0].Token.Arg(), MaxBytes)
	})
	results := pg.ColumnOf(x.Taken, ended)
	r.wantCheap("giving back one", most, func(b *pg.Batch) { r.q.giveBack(b, &exchange{Returned: results[:1], VacanciesFrom: since}) })
	r.wantCheap("giving back several", most, func(b *pg.Batch) { r.q.giveBack(b, &exchange{Returned: results[1:], VacanciesFrom: since}) })
}

// The plans are made while the tables are known to be empty, and must suit them when they are full.
func TestCostOfAStepDoesNotGrowWithTheBacklog(t *testing.T) {
	r := newRig(t)
	r.Exec(`VACUUM ANALYZE semel.queued_intake, semel.task_pending, semel.queued_vacancies`)
	r.cheapSteps("x/early%d")
	r.add(slices.Concat(names("deep/a-%d", 2000), names("wide/b%d", 2000))...)
	r.cheapSteps("x/late%d")
}

func TestOldSnapshotSlowsNoStep(t *testing.T) {
	r := newRig(t)
	old, err := r.Pool.BeginTx(t.Context(), pgx.TxOptions{IsoLevel: pgx.RepeatableRead})
	must(t, err)
	defer func() { must(t, old.Rollback(t.Context())) }()
	_, err = old.Exec(t.Context(), `SELECT 1`)
	must(t, err)
	r.add(slices.Concat(names("x/gone%d", 1000), names("x/late0-%d", 1000))...)
	r.Exec(`UPDATE semel.task_pending SET due_at = now() - interval '1 hour'; DELETE FROM semel.task_pending`)
	n := 0
	testenv.Eventually(t, "the busy track has a floor", func() bool {
		n++
		time.Sleep(50 * time.Millisecond) // Few rows are then above the floor.
		r.add(fmt.Sprint("x/late0-again", n))
		r.exchange(0, ended(r.exchange(1)[0]))
		return r.q.floors.Args()[1] != nil
	})
	r.cheapSteps("x/late%d")

	r.wantTaken("")
	if from := r.cursors.Tasks.From(); time.Since(from) > time.Minute {
		t.Errorf("the next search starts from %s", from)
	}
}
