package effect_test

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/semel/semel/effect"
)

func TestCallsThatOneSlowCommitHeldUpTakeNewTurns(t *testing.T) {
	r := newRig(t)
	// Every intent commits at the same moment, after all the turns have passed.
	r.exec(`CREATE TABLE stall AS SELECT now() + interval '2 s' AS until;
		CREATE FUNCTION slow() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_sleep_until(until) FROM public.stall; RETURN NULL; END';
		CREATE TRIGGER slow AFTER INSERT ON semel.journal_effects FOR EACH ROW EXECUTE FUNCTION slow()`)
	stallEnds := value[time.Time](r, `SELECT until FROM stall`)
	var mu sync.Mutex
	var starts []time.Time
	e := effect.Effect[int, int]{Name: "charge", Limit: effect.Limit{Name: "bank", PerSecond: 2},
		Call: func(context.Context, string, int) (int, error) {
			mu.Lock()
			defer mu.Unlock()
			starts = append(starts, time.Now())
			return 0, nil
		}}
	for _, err := range together(3, func(_ func(), i int) error {
		_, err := e.Do(r.run(fmt.Sprint(i)), "a", 1)
		return err
	}) {
		r.must(err)
	}
	// A slow machine only makes the last call later.
	took := slices.MaxFunc(starts, time.Time.Compare).Sub(stallEnds)
	equal(r, fmt.Sprint("three calls at two a second took a second, with ", took), took >= time.Second, true)
}
