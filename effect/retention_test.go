package effect_test

import (
	"testing"
	"time"

	"github.com/semel/semel/effect"
	"github.com/semel/semel/internal/testing/testenv"
)

func TestAProgramPurgesOnlyWhatIsSettled(t *testing.T) {
	r, m := newRig(t), new(model)
	e := r.undoable(r.blind())
	for _, key := range []string{"settled", "unknown", "undoing"} {
		r.memo(r.run(key), "plan", new(model), 1)
		r.do(r.run(key), e, "a", nil)
	}
	guarded := r.guarded()
	guarded.LookAlike.Window = 30 * 24 * time.Hour
	r.do(r.run("still guards"), guarded, "a", nil)
	r.next(losesReply, declines)
	r.doAnother(r.run("unknown"), e, "b", effect.ErrUnknown)
	r.is(effect.Abandon(r.run("undoing"), e), effect.ErrRejected)
	r.pass(8 * 24 * time.Hour)

	r.memo(runOf(r.newLedger(effect.Config{Name: "shop", Pool: r.pool}), "new"), "plan", m, 1)
	testenv.Eventually(t, "the settled call is purged", func() bool { return r.state("settled", "a") == "" })
	equal(r, "effects", value[string](r, `SELECT string_agg(key, ', ' ORDER BY key) FROM semel.journal_effects`), "still guards, undoing, undoing, unknown, unknown")
	equal(r, "memos", value[string](r, `SELECT string_agg(key, ', ' ORDER BY key) FROM semel.journal_memos`), "new, undoing, unknown")
}
