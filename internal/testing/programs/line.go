package programs

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/semel/semel"
	"github.com/semel/semel/await"
	"github.com/semel/semel/effect"
)

// line is one branch of a run.
type line struct {
	number int
	world  World
	drill  Drill
	// behind is the failures that it has gone on from.
	behind []string
	// holdsReplay is set once it has been given a replayed failure, which it will return.
	holdsReplay bool
}

func (l *line) flakeOnce(ctx context.Context, name string, isFlaky bool) error {
	if isFlaky && l.world.Flakes(ctx, name) {
		return semel.Definite(ErrFlaky)
	}
	return nil
}

// failUntilPassed is a provider that recovers as soon as a later step stands.
func (l *line) failUntilPassed(ctx context.Context, at string, failure error) error {
	if l.world.HasRecovered(ctx, at) {
		return nil
	}
	return failure
}

func (l *line) goOnFrom(at string) { l.behind = append(l.behind, at) }

// after follows each step but a memo.
func (l *line) after(err error) error { return l.afterAny(err, false) }

func (l *line) afterAny(err error, isMemo bool) error {
	if err == nil {
		for _, at := range l.behind {
			l.world.Recover(at, isMemo)
		}
	}
	l.drill.AfterStep(l.behind, err)
	return err
}

func (l *line) afterAct(name string, err error) error {
	if err == nil {
		l.drill.Stands(name)
		l.comePast([]string{name})
	}
	return l.after(err)
}

func (l *line) comePast(acts []string) {
	if l.holdsReplay {
		l.drill.PassesWithReplay(acts)
	}
}

func (l *line) call(ctx context.Context, via, label, input string, answer func(context.Context) error) (string, error) {
	asked := false
	result, err := l.world.Effect(via, input, func(ctx context.Context) error { asked = true; return answer(ctx) }).Do(ctx, label, input)
	l.holdsReplay = l.holdsReplay || !asked && errors.Is(err, ErrFlaky)
	return result, l.afterAct(input, err)
}

func (l *line) approval(ctx context.Context, name string) (string, error) {
	answer, err := await.Signal[string](ctx, name, 0)
	if err == nil {
		l.drill.Approved(name, answer)
	}
	return answer, l.afterWait(Question{Name: name}, err)
}

func (l *line) next(ctx context.Context, mailbox string) (string, error) {
	said, err := await.Next[string](ctx, mailbox, 0)
	return said, l.afterWait(Question{Name: mailbox, IsMailbox: true}, err)
}

// afterWait has the answer sent only once the wait is open.
func (l *line) afterWait(q Question, err error) error {
	if errors.Is(err, await.ErrWaiting) {
		err = errors.Join(err, l.world.Ask(q))
	}
	return l.after(err)
}

func (l *line) memo(ctx context.Context, name string, actsInside []string, fn func(context.Context) (string, error)) (string, error) {
	asked := false
	result, err := effect.Memo(ctx, name, func(ctx context.Context) (string, error) {
		asked = true
		return fn(ctx)
	})
	if !asked {
		l.comePast(actsInside)
		l.holdsReplay = l.holdsReplay || errors.Is(err, ErrFlaky)
	}
	return result, l.afterAny(err, true)
}

func (l *line) parallel(ctx context.Context, parts []Program) (string, error) {
	results, lines := make([]string, len(parts)), make([]line, len(parts))
	var branches []func(context.Context) error
	for i, part := range parts {
		lines[i] = *l
		lines[i].behind = slices.Clone(l.behind)
		branches = append(branches, func(ctx context.Context) (err error) {
			results[i], err = part.run(ctx, &lines[i])
			return err
		})
	}
	err := l.drill.Parallel(ctx, branches...)
	before := len(l.behind)
	for _, branch := range lines {
		l.behind, l.holdsReplay = append(l.behind, branch.behind[before:]...), l.holdsReplay || branch.holdsReplay
	}
	return fmt.Sprint(results), err
}
