package effect_test

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"strings"
	"testing"

	"github.com/semel/semel"
	"github.com/semel/semel/admin"
	"github.com/semel/semel/effect"
)

type hidden struct{ cents int }

type partlyHidden struct {
	Customer string
	cents    int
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

func TestAValueThatWouldBeLostIsRefusedBeforeAnyCall(t *testing.T) {
	r := newRig(t)
	type quote struct{ Lines []partlyHidden }
	lossy := quote{[]partlyHidden{{"c1", 500}}}
	misspelt := r.blind()
	misspelt.Fields = []string{"customer", "amount"}
	_, memoErr := remember(r.run("k"), "quote", lossy)
	_, inputErr := echo[quote](r, 1).Do(r.run("k"), "a", lossy)
	_, outputErr := echo[int](r, hidden{500}).Do(r.run("k"), "a", 500)
	_, fieldsErr := misspelt.Do(r.run("k"), "a", ten)
	for err, cause := range map[error]string{
		memoErr: "quote.Lines[0].cents would be lost", inputErr: "quote.Lines[0].cents would be lost",
		outputErr: "hidden.cents would be lost", fieldsErr: `lists "amount" in Fields`,
	} {
		r.class(err, semel.ClassPermanent)
		r.says(err, cause)
	}
	r.saw("")
	equal(r, "records", value[int](r, `SELECT (SELECT count(*) FROM semel.journal_effects) + (SELECT count(*) FROM semel.journal_memos)`), 0)
}

func TestACallWhoseOutputIsRefusedStands(t *testing.T) {
	r := newRig(t)
	first, fallback := echo[int](r, partlyHidden{"c1", 5}), echo[int](r, 1)
	fallback.Name = "other provider"
	for range 2 {
		ctx := r.run("k")
		_, err := first.Do(ctx, "a", 1)
		r.says(err, "partlyHidden.cents would be lost", "semel resolve")
		_, err = fallback.Do(ctx, "a", 2)
		r.says(err, "refused")
	}
	equal(r, "what is kept", value[string](r, `SELECT (convert_from(output, 'UTF8')::json->'rest')::text FROM semel.journal_effects`), `{"Customer":"c1"}`)

	operator, err := admin.New(admin.Config{Pool: r.pool})
	r.must(err)
	_, err = operator.Do(t.Context(), admin.Request{
		Action: admin.ResolveDone, Filter: admin.Filter{Refs: []string{value[string](r, `SELECT id::text FROM semel.journal_effects`)}},
		Output: []byte(`{"Customer":"c1"}`), Actor: "test",
	})
	r.must(err)
	out, err := first.Do(r.run("k"), "a", 1)
	r.must(err)
	equal(r, "the output", out.Customer, "c1")
	r.saw("call")
}

func TestACallThatHasARecordIsSeenThroughThoughItWouldNowBeRefused(t *testing.T) {
	r := newRig(t)
	type asStored struct{ Customer string }
	_, err := echo[asStored](r, 7).Do(r.run("k"), "a", asStored{"c1"})
	r.must(err)
	e := echo[partlyHidden](r, 8)
	e.Fields = []string{"customer", "amount"}
	out, err := e.Do(r.run("k"), "a", partlyHidden{"c1", 5})
	r.must(err)
	equal(r, "the replay", out, 7)
	r.saw("call")
}

// sealed is written with a fresh nonce each time, as under a cipher.
type sealed struct{ text string }

func (s sealed) MarshalJSON() ([]byte, error) { return json.Marshal(rand.Text() + ":" + s.text) }

func (s *sealed) UnmarshalJSON(data []byte) error {
	err := json.Unmarshal(data, &s.text)
	_, s.text, _ = strings.Cut(s.text, ":")
	return err
}

func TestATypeThatEncryptsItselfWorks(t *testing.T) {
	r := newRig(t)
	type payment struct {
		Cards []sealed
		Note  string
	}
	whole := echo[payment](r, sealed{"token"})
	byCard := whole
	byCard.Fields = []string{"cards"}
	for _, note := range []string{"as first worded", "as worded again"} {
		ctx := r.run("k")
		card, err := remember(ctx, "card", sealed{"4242"})
		r.must(err)
		equal(r, "the memo", card.text, "4242")
		token, err := whole.Do(ctx, "a", payment{Cards: []sealed{card, {"5555"}}})
		r.must(err)
		equal(r, "the output", token.text, "token")
		_, err = byCard.Do(ctx, "b", payment{[]sealed{{"6011"}}, note})
		r.must(err)
	}
	_, err := whole.Do(r.run("k"), "a", payment{Cards: []sealed{{"5555"}, {"4242"}}})
	equal(r, "other cards are another input", errors.As(err, new(*effect.InputError)), true)
	r.saw("call call")
}

func TestAMemoThatGainsAMemberAndLosesOneIsNotReadWhateverItsTags(t *testing.T) {
	r := newRig(t)
	type renamed struct {
		Customer string `json:"customer,omitempty"`
		Amount   int    `json:"amount,omitzero"`
	}
	_, err := remember(r.run("k"), "quote", map[string]any{"customer": "c1", "cents": 500})
	r.must(err)
	_, err = remember(r.run("k"), "quote", renamed{})
	r.says(err, `has "cents"`, `lacks "amount"`)
}

func TestAMemoNameUsedTwiceIsRefused(t *testing.T) {
	r := newRig(t)
	twice := func(ctx context.Context) error {
		_, first := remember(ctx, "order", "A")
		_, second := remember(ctx, "order", "B")
		return errors.Join(first, second)
	}
	err := twice(r.run("k"))
	r.class(err, semel.ClassPermanent)
	r.says(err, "memo order", "used twice")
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
		ctx := r.run("k")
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
