package effect

import (
	"cmp"
	"context"
	"crypto/sha256"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/canon"
	"github.com/semel/semel/internal/journal"
	"github.com/semel/semel/internal/kit/text"
)

// Ask is [LimitedMemo] for a loop that a framework owns, whose memos all have one name. A
// rerun finds an answer by its question, of which only a hash is stored, or else by its place
// among that name's answers. Calls that overlap are found by their questions alone.
//
// The label is the same on every run, and no other answer of the task has it. Put it in the
// names of the steps that follow from the answer.
func Ask[T any](ctx context.Context, limit Limit, name string, question []byte, fn func(ctx context.Context) (T, error)) (answer T, label string, err error) {
	run, err := journal.Enter(ctx)
	if err != nil {
		return answer, "", err
	}
	if err := cmp.Or(text.CheckName("the memo's name", name), journal.Limit(limit).Check()); err != nil {
		return answer, "", semel.Permanent(err)
	}
	var fresh T
	asked := sha256.Sum256(question)
	err = run.RememberNext(ctx, journal.Memo{
		Name: name, Limit: journal.Limit(limit), Question: asked[:],
		Make: func(ctx context.Context) (err error) {
			fresh, err = fn(ctx)
			return err
		},
		Encode: func() ([]byte, error) { return encode(fresh) },
		Read: func(stored []byte) (err error) {
			if answer, err = canon.Load[T](stored); err == nil {
				content := sha256.Sum256(append([]byte(name+"\n"), stored...))
				label, _ = run.ToolLabel(ctx, "", content[:]) // No tool has that name.
			}
			return err
		},
	})
	return answer, label, err
}
