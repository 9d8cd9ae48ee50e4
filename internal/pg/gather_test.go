package pg

import (
	"errors"
	"runtime"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"
)

// recorder sends rounds that each take some time. The tests' clock is simulated.
type recorder struct {
	Gatherer[int]
	takes time.Duration

	mu      sync.Mutex
	rounds  [][]int
	callers sync.WaitGroup
}

func (r *recorder) send(items []int) error {
	r.mu.Lock()
	r.rounds = append(r.rounds, items)
	r.mu.Unlock()
	time.Sleep(r.takes)
	return nil
}

// start makes the writes one after another, each as soon as the last has begun to wait.
func (r *recorder) start(writes ...GatheredWrite[int]) {
	for _, w := range writes {
		r.callers.Go(func() { _, _ = r.Do(w, r.send) })
		synctest.Wait()
	}
}

func (r *recorder) want(t *testing.T, want ...[]int) {
	t.Helper()
	r.mu.Lock()
	defer r.mu.Unlock()
	slices.SortFunc(r.rounds, slices.Compare)
	if !slices.EqualFunc(r.rounds, want, slices.Equal) {
		t.Errorf("got the rounds %v, want %v", r.rounds, want)
	}
}

func write(n int) GatheredWrite[int] {
	return GatheredWrite[int]{Item: n, Row: ID{byte(n), byte(n >> 8)}}
}

func TestTheFirstWriteGoesAtOnceAndTheNextGoTogether(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := &recorder{takes: patience / 2}
		r.start(write(1), write(2), write(3))
		r.want(t, []int{1})
		r.callers.Wait()
		r.want(t, []int{1}, []int{2, 3})
	})
}

func TestAStuckRoundHoldsUpNoOther(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := &recorder{takes: time.Hour}
		r.start(write(1), write(2))
		time.Sleep(2 * patience)
		r.want(t, []int{1}, []int{2})
		r.callers.Wait()
	})
}

func TestARoundHasEachRowOnceAndIsBounded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := &recorder{takes: patience / 2}
		again, large := write(2), write(4)
		again.Item, large.Bytes = 3, MaxSharedCommit
		small := write(5)
		small.Bytes = 1
		r.start(write(1), write(2), again, large, small)
		full := []int{5}
		for n := 6; n <= 5+mostWrites; n++ {
			r.start(write(n))
			full = append(full, n)
		}
		r.callers.Wait()
		r.want(t, []int{1}, []int{2}, []int{3, 4}, full[:mostWrites], full[mostWrites:])
	})
}

func TestWritesLearnThatTheirSenderHasEnded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := &recorder{takes: patience / 2}
		r.start(write(1))
		go func() { _, _ = r.Do(write(2), func([]int) error { runtime.Goexit(); return nil }) }()
		synctest.Wait()
		if shared, err := r.Do(write(3), r.send); !shared || !errors.Is(err, errNotSent) {
			t.Errorf("got %t and %v", shared, err)
		}
	})
}
