package queue

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
	"github.com/semel/semel/internal/task"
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
}

func newRig(t *testing.T) *rig {
	r := &rig{Env: testenv.NewMigrated(t), t: t, sequences: map[string]uint64{}, storedAt: time.Now().Truncate(time.Microsecond)}
	db, err := pg.New(r.Pool, "")
	must(t, err)
	r.q = newStore(db, "orders")
	r.q.Lease = time.Hour
	_, err = r.q.Open(t.Context())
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
	return &incomingTask{Consumer: "orders", Identity: id, OrderingKey: orderingKey, Route: "work",
		Message: &schema.Message{Subject: id.Key, Stream: "TASKS", Sequence: r.sequences[name], StoredAt: r.storedAt}}
}

func (r *rig) copy(names ...string) {
	r.t.Helper()
	must(r.t, r.q.Copy(r.t.Context(), pg.ColumnOf(names, r.incoming)))
}

func (r *rig) place(upTo uint64) int {
	r.t.Helper()
	placed, err := r.q.Place(r.t.Context(), horizon{Sequence: upTo})
	must(r.t, err)
	return placed
}

func (r *rig) add(names ...string) {
	r.t.Helper()
	r.copy(names...)
	for r.place(everything) > 0 {
		continue
	}
}

// take takes tracks and reads them.
func (r *rig) take(want wantedTracks) []*track {
	r.t.Helper()
	tracks, err := r.q.Exchange(r.t.Context(), nil, want)
	must(r.t, err)
	for _, t := range tracks {
		t.Depth = 10
	}
	must(r.t, r.q.Read(r.t.Context(), tracks))
	return tracks
}

// wantTaken takes up to ten tracks, and compares their entries.
func (r *rig) wantTaken(want string) []*track {
	r.t.Helper()
	tracks := r.take(wantedTracks{Tracks: 10})
	r.wantEntries(tracks, want)
	return tracks
}

func (r *rig) wantEntries(tracks []*track, want string) {
	r.t.Helper()
	got := strings.Join(pg.ColumnOf(tracks, func(t *track) string {
		return strings.Join(pg.ColumnOf(t.Entries, func(e *entry) string { return e.Message.Subject }), " ")
	}), " | ")
	if got != want {
		r.t.Fatalf("took %q, want %q", got, want)
	}
}

func (r *rig) giveBack(results ...*trackResult) {
	r.t.Helper()
	_, err := r.q.Exchange(r.t.Context(), results, wantedTracks{})
	must(r.t, err)
}

func (r *rig) sweep(held ...schema.Lease) {
	r.t.Helper()
	must(r.t, r.q.Sweep(r.t.Context(), &sweepRound{Held: held, MaxDepth: 1}))
}

// park gives a track back with its first task snoozing, and returns that task's row.
func (r *rig) park(t *track) *task.Pending {
	r.t.Helper()
	m := t.Entries[0].Message
	id := schema.TaskID("orders", semel.Identity{Key: m.Subject})
	r.Exec(`INSERT INTO semel.task_pending (id, aside, consumer, scope, key, hop, state, reason, error, attempts, stalls, crashes, abandoning,
			due_at, subject, envelope, stream, stream_seq, stored_at)
		VALUES ($1, false, 'orders', '', $2, '', 'retrying', 'snoozed', '', 0, 0, 0, false, now() + interval '1 hour', $2, $3, 'TASKS', $4, $5)`,
		id.Arg(), m.Subject, m.Envelope(), int64(m.Sequence), m.StoredAt)
	r.giveBack(&trackResult{Track: t, Parked: t.Entries[0], ParkedAs: id})
	return &task.Pending{ID: id, Token: pg.NewToken()}
}

func (r *rig) ask(name string, row *task.Pending) {
	r.t.Helper()
	asking := r.incoming(name)
	asking.Parked = row.ID
	_, err := r.q.Ask(r.t.Context(), []*incomingTask{asking}, []*task.Pending{row})
	must(r.t, err)
}

func TestMessagesArePlacedOnceInStreamOrderAndUpToTheHorizon(t *testing.T) {
	r := newRig(t)
	r.sequences = map[string]uint64{"a-1": 1, "b-1": 2, "a-2": 3, "a-3": 4}
	r.copy("a-3", "a-2", "a-2")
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
	r.add("x/a", "x/b", "x/c", "y/d", "y/e", "y/f", "z/g")
	caps := scopeCaps{"work": 2}
	first := r.take(wantedTracks{Tracks: 2, Caps: caps})
	r.wantEntries(first, "a | d")
	r.wantEntries(r.take(wantedTracks{Tracks: 10, After: first[1].turn, Caps: caps}), "g | b | e")
	r.wantEntries(r.take(wantedTracks{Tracks: 10, Caps: caps}), "")
	r.giveBack(&trackResult{Track: first[0], Ended: first[0].Entries})
	r.wantEntries(r.take(wantedTracks{Tracks: 10, Caps: caps}), "c")
}

func TestTrackThatIsGivenBackGoesOnFromItsFirstTaskThatHasNotEnded(t *testing.T) {
	r := newRig(t)
	r.add("a-1", "a-2", "b-1", "c-1")
	tracks := r.wantTaken("a-1 a-2 | b-1 | c-1")
	a, b, c := tracks[0], tracks[1], tracks[2]
	r.giveBack(&trackResult{Track: a, Ended: a.Entries[:1]}, &trackResult{Track: b, Ended: b.Entries}, &trackResult{Track: c, Rest: time.Hour})
	r.sweep()
	r.wantTaken("a-2")
	if left := r.Count(`SELECT count(*) FROM semel.queued_tracks`); left != 2 {
		t.Errorf("%d tracks are left, want 2", left)
	}
}

func TestSweepFreesOnlyTracksWhoseLeaseWasNotRenewed(t *testing.T) {
	r := newRig(t)
	r.add("a-1", "b-1")
	tracks := r.wantTaken("a-1 | b-1")
	r.Exec(`UPDATE semel.queued_tracks SET until = now() - interval '1 second'`)
	r.sweep(tracks[0].Lease)
	if lapses := r.wantTaken("b-1")[0].Lapses; lapses != 1 {
		t.Errorf("the track has %d lapses, want 1", lapses)
	}
	r.giveBack(&trackResult{Track: tracks[1]}) // The copy that lost it cannot take it from the next.
	r.wantTaken("")
}

func TestParkedTaskBlocksItsTrackUntilItHasEnded(t *testing.T) {
	r := newRig(t)
	r.add("a-1", "a-2")
	r.park(r.wantTaken("a-1 a-2")[0])
	r.sweep()
	r.wantTaken("")
	r.Exec(`DELETE FROM semel.task_pending`)
	r.sweep()
	r.giveBack(&trackResult{Track: r.wantTaken("a-1 a-2")[0]})
	r.wantTaken("a-2")
}

func TestParkedTaskIsResumedOnlyIfItAsksWithItsLease(t *testing.T) {
	r := newRig(t)
	r.add("a-1")
	row := r.park(r.wantTaken("a-1")[0])
	r.ask("a-1", row) // As a copy that froze, while the task ran elsewhere and snoozed.
	r.wantTaken("")
	if due := r.Count(`SELECT count(*) FROM semel.queued_entries WHERE due`); due != 0 {
		t.Fatal("a snooze was cut short")
	}

	r.Exec(`UPDATE semel.task_pending SET state = 'running', token = $1`, row.Token.Arg())
	r.ask("a-1", row)
	tracks := r.wantTaken("a-1")
	resumed, err := r.q.Resume(t.Context(), tracks)
	must(t, err)
	if got := resumed[tracks[0]]; got == nil || got.ID != row.ID {
		t.Errorf("resumed %+v, want the row %s", got, row.ID)
	}
}

func TestTrackThatACrashHasUndoneIsNotReadFromTheMiddle(t *testing.T) {
	r := newRig(t)
	r.add("x-0", "a-0", "a-1")
	tracks, err := r.q.Exchange(t.Context(), nil, wantedTracks{Tracks: 2})
	must(t, err)
	r.Exec(`DELETE FROM semel.queued_entries; DELETE FROM semel.queued_tracks; UPDATE semel.queued_consumers SET placed = 0`)
	r.add("a-0", "a-1")
	must(t, r.q.Read(t.Context(), tracks))
	r.wantEntries(tracks, " | ")
}

// wantCheap runs statements, and fails if they scan a table of the queue or read more than most index entries.
func (r *rig) wantCheap(what string, most int, fill func(*pg.Batch)) {
	r.t.Helper()
	var scans, entries [2]int
	count := func(b *pg.Batch, i int) {
		b.Queue(`SELECT sum(pg_stat_get_xact_numscans(oid)) FILTER (WHERE relkind = 'r'),
				sum(pg_stat_get_xact_tuples_returned(oid)) FILTER (WHERE relkind = 'i')
			FROM pg_class WHERE relname LIKE 'queue%'`).QueryRow(func(row pgx.Row) error { return row.Scan(&scans[i], &entries[i]) })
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

// The plans are made while the tables are known to be empty, and must suit them when they are full.
func TestCostOfAStepDoesNotGrowWithTheBacklog(t *testing.T) {
	r := newRig(t)
	r.Exec(`VACUUM ANALYZE semel.queued_intake, semel.queued_entries, semel.queued_tracks`)
	const few, most = 10, 200
	names := func(format string, n int) (all []string) {
		for i := range n {
			all = append(all, fmt.Sprintf(format, i))
		}
		return all
	}
	steps := func(round string) {
		r.copy(names("a/"+round+"%d", few)...)
		r.wantCheap("placing", most, func(b *pg.Batch) {
			b.Queue(place, "orders", everything, 0, nil, maxPlaced, MaxBytes)
		})
		results := pg.ColumnOf(r.take(wantedTracks{Tracks: few / 2}), func(t *track) *trackResult { return &trackResult{Track: t, Ended: t.Entries[:1]} })
		r.wantCheap("giving back one", most, func(b *pg.Batch) { r.q.giveBack(b, results[:1]) })
		r.wantCheap("giving back several", most, func(b *pg.Batch) { r.q.giveBack(b, results[1:]) })
		r.wantCheap("taking", most, func(b *pg.Batch) {
			b.Queue(take, "orders", "", "", few, []string{"work"}, []int32{100}, pg.NewToken().Arg(), time.Hour)
		})
	}
	steps("early")
	r.add(slices.Concat(names("deep/a-%d", 2000), names("wide/b%d", 2000))...)
	r.Exec(`VACUUM semel.queued_intake`) // Or placing would step over the dead entries of that backlog.
	steps("late")
}
