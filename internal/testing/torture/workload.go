package main

import (
	"context"
	"errors"
	"math/rand/v2"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel/internal/testing/programs"
	"github.com/semel/semel/migrations"
)

const eventsStream, briefStream, fencedStream = "EVENTS", "BRIEF", "FENCED"

// briefWindow is a duplicate window that is over before any takeover. Only the
// relay's own search keeps a second copy out of a stream that has it.
const briefWindow = 100 * time.Millisecond

// batchTimeout is how long the broker keeps a silent atomic batch. Every takeover
// at the fence waits for that long, so it is well below the usual 10 seconds.
const batchTimeout = 2 * time.Second

var streams = []jetstream.StreamConfig{
	{Name: tasksStream, Subjects: []string{"tasks.>"}, Replicas: 3},
	{Name: ticketsStream, Subjects: []string{"tickets.>"}, Replicas: 3},
	{Name: eventsStream, Subjects: []string{"events.>"}, Replicas: 3},
	{Name: briefStream, Subjects: []string{"brief.>"}, Replicas: 3, Duplicates: briefWindow},
	{
		Name: fencedStream, Subjects: []string{"fenced.>"}, Replicas: 3, Duplicates: briefWindow,
		AllowAtomicPublish: true, Metadata: map[string]string{"semel.fence": batchTimeout.String()},
	},
}

// No business table has a unique constraint, so that a duplicate shows.
const businessTables = `
	CREATE TABLE orders (n integer NOT NULL, nonce bigint NOT NULL, attempt integer NOT NULL);
	CREATE TABLE postings (position bigserial, n integer NOT NULL, nonce bigint NOT NULL, attempt integer NOT NULL);
	CREATE TABLE trips (n integer NOT NULL, nonce bigint NOT NULL, attempt integer NOT NULL, charge bigint NOT NULL, cents bigint NOT NULL);
	CREATE TABLE agents (n integer NOT NULL, nonce bigint NOT NULL, attempt integer NOT NULL, result text NOT NULL);
	CREATE TABLE notices (n integer NOT NULL, charge bigint NOT NULL, mail bigint NOT NULL)`

func createTables(ctx context.Context, pool *pgxpool.Pool) error {
	tables := businessTables + ";" + programs.Table + ";" + stampTables()
	for _, s := range scenarios {
		tables += ";" + s.tables
	}
	if _, err := pool.Exec(ctx, tables); err != nil {
		return err
	}
	return errors.Join(migrations.Up(ctx, pool, ""), migrations.Up(ctx, pool, ticketsSchema))
}

// topUp is the tasks that are added when a fault still waits for its moment.
const topUp = 24

// workload says what each task is, from its number alone. Each fault brings a share
// of the planned tasks. Top-ups are numbered after them.
type workload struct {
	seed           uint64
	planned, share int
}

func (s settings) workload() workload {
	return workload{seed: s.seed, planned: s.tasks, share: (s.tasks + s.faults - 1) / s.faults}
}

// job is a task as the producer sends it.
type job struct {
	task
	mode  mode
	twice bool
}

// The tasks of the slower modes go round these twists, so that even a short run has each.
var (
	longTwists    = [20]twist{1: abandons, 3: stumbles, 5: snoozes, 11: abandons, 13: stumbles, 15: snoozes, 18: doomed}
	eachTwists    = [30]twist{1: snoozes, 4: stumbles, 7: delays, 14: stumbles, 17: delays, 24: doomed, 27: delays}
	plainTwists   = [23]twist{2: stumbles, 11: stumbles, 19: doomed}
	orderedTwists = [41]twist{1: stumbles, 14: stumbles, 27: stumbles, 35: doomed}
	orderedModes  = [9]mode{
		orderedGroup, orderedGroup, orderedEach, orderedPipelined, orderedPipelined, orderedPipelined, orderedLong, orderedGroup, orderedGroup,
	}
)

// job gives every share, and every top-up, all modes. Over a quarter are generated agents. The other
// slow modes get a number that does not grow with the share, so half of a large run is groups and batches.
func (w workload) job(n int) job {
	round, place, share := n/w.share, n%w.share, w.share
	if n >= w.planned {
		round, place, share = (n-w.planned)/topUp, (n-w.planned)%topUp, topUp
	}
	dice := rand.NewPCG(w.seed, uint64(n))
	j := job{task: task{N: n}, mode: batch, twice: dice.Uint64()%50 == 0}
	// takes reports whether the task is among the next so many of its share. If so, turn counts such tasks.
	var turn int
	takes := func(many int) bool {
		turn = round*many + place + int(w.seed%1000)
		place -= many
		return place < 0
	}
	switch {
	case takes(min(share/8, 5)):
		j.mode, j.Twist = long, longTwists[turn%len(longTwists)]
		return j
	case takes(share/4 + 1):
		j.mode, j.Seed = agent, uint32(dice.Uint64())
		return j
	case takes(min(share/6, 15)):
		j.mode, j.Twist = each, eachTwists[turn%len(eachTwists)]
		return j
	case takes(min(share/5, 30)):
		j.mode, j.Twist = orderedModes[turn%len(orderedModes)], orderedTwists[turn%len(orderedTwists)]
		return j
	case takes(min(share/12, 30)):
		j.mode, j.Twist = pipelined, plainTwists[turn%len(plainTwists)]
		return j
	case takes(min(share/12, 15)):
		j.mode, j.Twist = viaSQL, plainTwists[turn%len(plainTwists)]
		return j
	case place%20 == 5:
		j.mode = pipelined
	case place%10 == 0: // A task in a group still costs a round trip, and one in a batch none.
		j.mode = group
	}
	// A failure takes a whole group or batch with it, so it is rarer there.
	switch dice.Uint64() % uint64(12*w.share) {
	case 0:
		j.Twist = doomed
	case 1, 2:
		j.Twist = stumbles
	}
	return j
}
