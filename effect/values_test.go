package effect_test

import (
	"bytes"
	"context"
	"errors"
	"log/slog"
	"strings"
	"testing"

	"github.com/semel/semel"
	"github.com/semel/semel/effect"
)

type hidden struct{ cents int }

type partlyHidden struct {
	Customer string
	cents    int
}

func (r *rig) strict() *effect.Ledger {
	return r.newLedger(effect.Config{Name: "shop", Pool: r.pool, Strict: true})
}

func (r *rig) says(err error, phrases ...string) {
	r.t.Helper()
	for _, phrase := range phrases {
		if err == nil || !strings.Contains(err.Error(), phrase) {
			r.t.Fatalf("the error %v does not say %q", err, phrase)
		}
	}
}

func remember[T any](ctx context.Context, name string, value T) (T, error) {
	return effect.Memo(ctx, name, func(context.Context) (T, error) { return value, nil })
}

func echo[In, Out any](r *rig, out Out) effect.Effect[In, Out] {
	return effect.Effect[In, Out]{Name: "charge", Call: func(context.Context, string, In) (Out, error) {
		r.note("call")
		return out, nil
	}}
}

func TestAValueThatWouldBeLostWholeAndThenUsedIsRefused(t *testing.T) {
	r := newRig(t)
	_, memoErr := remember(r.run("k"), "quote", hidden{500})
	byInput, byOutput := echo[hidden](r, 1), echo[int](r, hidden{500})
	byInput.Undo = func(context.Context, string, hidden, int) error { return nil }
	byOutput.Undo = func(context.Context, string, int, hidden) error { return nil }
	_, inputErr := byInput.Do(r.run("k"), "a", hidden{500})
	_, outputErr := byOutput.Do(r.run("k"), "a", 500)
	for _, err := range []error{memoErr, inputErr, outputErr} {
		r.class(err, semel.ClassPermanent)
		r.says(err, "effect_test.hidden.cents", "not exported")
	}
	r.saw("")
	equal(r, "records", value[int](r, `SELECT (SELECT count(*) FROM semel.journal_effects) + (SELECT count(*) FROM semel.journal_memos)`), 0)
}

func TestASlipIsLoggedOnceAndRefusedIfStrict(t *testing.T) {
	r := newRig(t)
	for name, c := range map[string]struct {
		slip func(ctx context.Context) error
		says string
	}{
		"memo": {func(ctx context.Context) error {
			_, err := remember(ctx, "quote", partlyHidden{"c1", 5})
			return err
		}, "partlyHidden.cents would be lost"},
		"input": {func(ctx context.Context) error {
			_, err := echo[hidden](r, 1).Do(ctx, "a", hidden{5})
			return err
		}, "hidden.cents would be lost"},
		"output": {func(ctx context.Context) error {
			_, err := echo[int](r, partlyHidden{"c1", 5}).Do(ctx, "a", 1)
			return err
		}, "partlyHidden.cents would be lost"},
		"fields": {func(ctx context.Context) error {
			e := r.blind()
			e.Fields = []string{"customer", "amount"}
			_, err := e.Do(ctx, "a", ten)
			return err
		}, "has no such JSON member"},
		"one name twice": {func(ctx context.Context) error {
			_, first := remember(ctx, "order", "A")
			_, second := remember(ctx, "order", "B")
			return errors.Join(first, second)
		}, "memo order is used twice"},
	} {
		var log bytes.Buffer
		lenient, err := effect.NewLedger(effect.Config{Name: "shop", Pool: r.pool, Logger: slog.New(slog.NewTextHandler(&log, nil))})
		r.must(err)
		r.must(c.slip(runOf(lenient, name+"1")))
		r.must(c.slip(runOf(lenient, name+"2")))
		equal(r, name+": lines logged", strings.Count(log.String(), c.says), 1)

		err = c.slip(runOf(r.strict(), name+"3"))
		r.class(err, semel.ClassPermanent)
		r.says(err, "Strict", c.says)
	}
	equal(r, "a call whose output is refused", r.state("output3", "a"), "done")
	equal(r, "a call whose input is refused", r.state("input3", "a"), "")
}

func TestALargeIDSurvivesAMemoAndAnUndo(t *testing.T) {
	r := newRig(t)
	const id = int64(9007199254740993)
	var undone [2]any
	e := echo[map[string]any, any](r, id)
	e.Undo = func(_ context.Context, _ string, in map[string]any, out any) error {
		undone = [2]any{in["id"], out}
		return nil
	}
	for range 2 {
		ctx := runOf(r.strict(), "k")
		args, err := remember(ctx, "args", map[string]any{"id": id, "count": 2})
		r.must(err)
		equal(r, "the arguments", [2]any{args["id"], args["count"]}, [2]any{id, 2.0})
		_, err = e.Do(ctx, "a", args)
		r.must(err)
	}
	r.must(effect.Abandon(r.run("k"), e))
	equal(r, "what Undo was given", undone, [2]any{id, id})
}

func TestARenamedFieldIsNeverReadAsZero(t *testing.T) {
	r := newRig(t)
	type renamed struct {
		Reference string `json:"reference"`
		Customer  string `json:"customer"`
		Amount    int    `json:"amount"`
	}
	_, err := remember(r.run("memo"), "quote", ten)
	r.must(err)
	ctx := r.run("memo")
	_, err = remember(ctx, "quote", renamed{})
	r.says(err, `has "cents"`, `"amount"`)
	_, err = r.blind().Do(ctx, "with the zero that it got", charge{})
	r.says(err, "refused")

	e := r.blind()
	e.Undo = func(context.Context, string, charge, receipt) error { return nil }
	r.do(r.run("k"), e, "a", nil)
	_, err = echo[charge](r, renamed{}).Do(r.run("k"), "a", ten)
	r.says(err, `has "cents"`, "semel resolve")
	next := echo[renamed](r, receipt{})
	next.Undo = func(context.Context, string, renamed, receipt) error { return r.serve("undo", "") }
	r.says(effect.Abandon(r.run("k"), next), `has "cents"`)
	r.saw("call")
}

func TestTheSameInputReplaysUnderNewRules(t *testing.T) {
	r := newRig(t)
	first := r.do(r.run("k"), r.blind(), "a", nil)
	withFields := r.blind()
	withFields.Fields = []string{"customer", "cents"}
	equal(r, "the replay with Fields", r.do(r.run("k"), withFields, "a", nil), first)

	type wider struct {
		charge
		Currency string `json:"currency"`
	}
	replay, err := echo[wider](r, receipt{}).Do(r.run("k"), "a", wider{charge: ten})
	r.must(err)
	equal(r, "the replay with an empty field", replay, first)

	_, err = echo[wider](r, receipt{}).Do(r.run("k"), "a", wider{charge{Customer: "c1", Cents: 5}, "EUR"})
	equal(r, "it is an InputError", errors.As(err, new(*effect.InputError)), true)
	r.says(err, `they differ in "cents", "currency"`)
	r.saw("call")
}

func TestAnEffectKeepsItsCallsUnderAFormerName(t *testing.T) {
	r := newRig(t)
	before := r.guarded()
	before.Undo = func(_ context.Context, reference string, _ charge, _ receipt) error {
		return r.serve("undo", reference)
	}
	after := before
	after.Name, after.FormerNames = "payment", []string{"charge"}

	r.next(busy)
	r.do(r.run("k"), before, "a", errBusy)
	first := r.do(r.run("k"), after, "a", nil)
	equal(r, "the reference", first.Reference, value[string](r, `SELECT id::text FROM semel.journal_effects WHERE name = 'charge'`))
	equal(r, "the replay by a copy that is not upgraded", r.do(r.run("k"), before, "a", nil), first)
	r.must(effect.Abandon(r.run("k"), after))

	r.do(r.run("k2"), before, "a", nil)
	r.do(r.run("k3"), after, "a", effect.ErrHeld)
	r.saw("call call undo call")
}
