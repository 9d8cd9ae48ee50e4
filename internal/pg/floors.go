package pg

import (
	"encoding/json"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"
)

const (
	// A line's floor is raised once busyLine of its rows have gone, and floors are at most every raiseEvery.
	busyLine   = 16
	raiseEvery = time.Second
	// mostFloors and mostPassed bound the lines that have a floor, and those that are watched.
	mostFloors = 128
	mostPassed = 10_000
)

// Floors is a [Cursor] for lines of rows that leave in the order of their positions. It knows for the busiest
// lines a position below which there is no row, so that a search for a line's first need not read those
// that are gone. It is safe for concurrent use.
//
// A restore or a failover may give out positions again, so floors count only on the server that they came from.
type Floors struct {
	mu        sync.Mutex
	server    time.Time
	floors    map[string]int64
	asJSON    string
	passed    map[string]passage
	nextRaise time.Time
}

type passage struct {
	rows int
	last int64
}

// Floor is the floor of a line, or 0. The two parameters take [Floors.Args].
func Floor(line, server, floors string) string {
	return `coalesce(CASE WHEN ` + server + `::timestamptz = pg_postmaster_start_time() THEN (` + floors + `::text::jsonb ->> (` + line + `))::bigint END, 0)`
}

// Args is the parameters of [Floor].
func (f *Floors) Args() []any {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.asJSON == "" {
		return []any{nil, nil}
	}
	return []any{f.server, f.asJSON}
}

// Pass notes that a row has probably left its line.
func (f *Floors) Pass(line string, position int64) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.passed == nil || len(f.passed) >= mostPassed {
		f.passed = map[string]passage{}
	}
	f.passed[line] = passage{f.passed[line].rows + 1, max(f.passed[line].last, position)}
}

// Raise is some lines whose floors are to be raised, each at most to a row that has passed.
type Raise struct {
	of       *Floors
	server   time.Time
	lines    []string
	from, to []int64
}

// Busy returns the lines whose floors are worth raising now, or nil.
func (f *Floors) Busy() *Raise {
	f.mu.Lock()
	defer f.mu.Unlock()
	if time.Now().Before(f.nextRaise) {
		return nil
	}
	f.nextRaise = time.Now().Add(raiseEvery)
	r := &Raise{of: f, server: f.server}
	for line, p := range f.passed {
		if p.rows >= busyLine && len(r.lines) < mostFloors {
			r.lines, r.from, r.to = append(r.lines, line), append(r.from, f.floors[line]), append(r.to, p.last)
			delete(f.passed, line)
		}
	}
	if len(r.lines) == 0 {
		return nil
	}
	return r
}

// Queue raises the floors. first selects the lowest position in the line r.line from r.floor on. The caller
// sees to it that no row can yet appear below both that and the rows that have passed.
func (r *Raise) Queue(b *Batch, first string) {
	b.Queue(`SELECT pg_postmaster_start_time(), ARRAY(SELECT least(passed, (`+first+`))
		FROM unnest($1::text[], $2::bigint[], $3::bigint[]) WITH ORDINALITY AS r(line, floor, passed, n) ORDER BY n)`, r.lines, r.from, r.to).
		QueryRow(func(row pgx.Row) error {
			var server time.Time
			var floors []int64
			if err := row.Scan(&server, &floors); err != nil {
				return err
			}
			return r.apply(server, floors)
		})
}

func (r *Raise) apply(server time.Time, floors []int64) error {
	f := r.of
	f.mu.Lock()
	defer f.mu.Unlock()
	if !server.Equal(r.server) {
		f.server, f.floors, f.passed, f.asJSON = server, map[string]int64{}, nil, ""
		return nil
	}
	for i, line := range r.lines {
		delete(f.floors, line)
		for other := range f.floors {
			if len(f.floors) < mostFloors {
				break
			}
			delete(f.floors, other)
		}
		f.floors[line] = floors[i]
	}
	encoded, err := json.Marshal(f.floors)
	f.asJSON = string(encoded)
	return err
}
