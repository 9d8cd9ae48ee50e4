package programs

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
	"github.com/semel/semel/await"
	"github.com/semel/semel/effect"
)

// The failures that a program goes on from.
var errOverloaded, errDown, errDeclined = errors.New("busy"), errors.New("down"), errors.New("declined")

// errAborted is the failure of a model that the handler's own watchdog has cut off.
var errAborted = fmt.Errorf("too slow: %w", context.Canceled)

// Shape says what programs to generate.
type Shape struct {
	// Depth is how deeply their parts nest.
	Depth int
	// IsBrief makes each one nested part, and not a group of them.
	IsBrief bool
	// PutsOff lets them act after a failure, and then return it all the same. A crash or a wait
	// in between has such a task held, since the act may have been its answer to the failure.
	PutsOff bool
}

type generator struct {
	*rand.Rand
	Shape
	names int
}

// Generate returns the same program for the same seed and shape.
func Generate(seed uint64, shape Shape) Program {
	g := &generator{Rand: rand.New(rand.NewPCG(seed, 25)), Shape: shape}
	if shape.IsBrief {
		return g.nested(shape.Depth)
	}
	return g.group(shape.Depth)
}

func (g *generator) name() string {
	g.names++
	return fmt.Sprint("s", g.names)
}

func (g *generator) any(depth int) Program {
	leaves := []func() Program{g.call, g.call, g.ask, g.sleep, g.emit, g.child, g.retry, g.approvals, g.listen, g.transact, g.tools}
	if depth == 0 || g.IntN(3) == 0 {
		return leaves[g.IntN(len(leaves))]()
	}
	return g.nested(depth)
}

func (g *generator) nested(depth int) Program {
	nested := []func(int) Program{g.group, g.group, g.memo, g.swallow, g.fallback, g.fallback}
	if g.PutsOff {
		nested = append(nested, g.putOff)
	}
	return nested[g.IntN(len(nested))](depth - 1)
}

func (g *generator) call() Program { return g.callThat(g.IntN(3) == 0) }

func (g *generator) callThat(flaky bool) Program {
	name, via := g.name(), LookedUp
	if g.IntN(8) == 0 {
		via = Blind
	}
	return Program{
		Text: fmt.Sprintf("%s(%s flaky=%t)", via, name, flaky), Acts: []string{name}, Result: name,
		run: func(ctx context.Context, l *line) (string, error) {
			name := l.drill.Label(name)
			return l.call(ctx, via, name, name, func(ctx context.Context) error { return l.flakeOnce(ctx, name, flaky) })
		},
	}
}

func (g *generator) ask() Program {
	name, flaky := g.name(), g.IntN(3) == 0
	return Program{
		Text: fmt.Sprintf("ask(%s flaky=%t)", name, flaky), Result: name,
		run: func(ctx context.Context, l *line) (string, error) {
			return l.memo(ctx, name, nil, func(ctx context.Context) (string, error) { return name, l.flakeOnce(ctx, name, flaky) })
		},
	}
}

func (g *generator) sleep() Program {
	name := g.name()
	return Program{Text: "sleep(" + name + ")", run: func(ctx context.Context, l *line) (string, error) {
		return "", l.after(await.Sleep(ctx, name, 30*time.Millisecond))
	}}
}

func (g *generator) emit() Program {
	name := g.name()
	return Program{Text: "emit(" + name + ")", Acts: []string{name}, run: func(ctx context.Context, l *line) (string, error) {
		return "", l.afterAct(name, await.Emit(ctx, name, EventSubject, Errand{l.number, name}))
	}}
}

func (g *generator) child() Program {
	name := g.name()
	return Program{Text: "child(" + name + ")", Acts: []string{name}, Result: name, run: func(ctx context.Context, l *line) (string, error) {
		child := await.Start[string](ctx, name, ChildSubject, Errand{l.number, name})
		result, err := child.Result(ctx)
		if err == nil || errors.Is(err, await.ErrWaiting) && l.drill.HasSent(name) {
			_ = l.afterAct(name, nil)
		}
		return result, err
	}}
}

// approvals is a loop of one or two rounds, each of which must get an answer of its own.
func (g *generator) approvals() Program {
	name := g.name()
	var rounds, answers []string
	for i := range 1 + g.names%2 {
		round := fmt.Sprint(name, " round ", i)
		rounds, answers = append(rounds, round), append(answers, round+" "+FirstAnswer)
	}
	return Program{Text: fmt.Sprintf("approvals(%s, %d)", name, len(rounds)), Result: fmt.Sprint(answers), run: func(ctx context.Context, l *line) (string, error) {
		var given []string
		for _, round := range rounds {
			answer, err := l.approval(ctx, round)
			if err != nil {
				return "", err
			}
			given = append(given, answer)
		}
		return fmt.Sprint(given), nil
	}}
}

// listen reads two messages from a mailbox, the first of them inside a memo.
func (g *generator) listen() Program {
	name := g.name()
	return Program{Text: "listen(" + name + ")", Result: strings.Join(messages, " "), run: func(ctx context.Context, l *line) (string, error) {
		next := func(ctx context.Context) (string, error) { return l.next(ctx, name) }
		first, err := l.memo(ctx, name, nil, next)
		if err != nil {
			return "", err
		}
		second, err := next(ctx)
		return first + " " + second, err
	}}
}

func (g *generator) transact() Program {
	name := g.name()
	return Program{Text: "transact(" + name + ")", Acts: []string{name}, Result: name, run: func(ctx context.Context, l *line) (string, error) {
		result, err := effect.Transact(l.drill.ForTransaction(ctx), name, func(ctx context.Context, tx pgx.Tx) (string, error) {
			return Errand{l.number, name}.Note(ctx, tx)
		})
		return result, l.afterAct(name, err)
	}}
}

// tools is a model that asks for the same thing twice, and gets it twice.
func (g *generator) tools() Program {
	name := g.name()
	acts := []string{name + " call 1", name + " call 2"}
	return Program{Text: "tools(" + name + ")", Acts: acts, Result: fmt.Sprint(acts), run: func(ctx context.Context, l *line) (string, error) {
		var results []string
		for _, act := range acts {
			result, err := effect.Tool(ctx, l.world.Effect(LookedUp, act, func(context.Context) error { return nil }), name)
			if err := l.afterAct(act, err); err != nil {
				return "", err
			}
			results = append(results, result)
		}
		return fmt.Sprint(results), nil
	}}
}

// retry fails once or twice under one name, and then succeeds.
func (g *generator) retry() Program {
	name, failures, kind := g.name(), 1+g.IntN(2), []string{"memo", "same input", "other input"}[g.IntN(3)]
	input := func(try int) string {
		if kind == "other input" {
			return fmt.Sprint(name, " draft ", try)
		}
		return name
	}
	p := Program{Text: fmt.Sprintf("retry(%s, %s, %d)", name, kind, failures), Result: fmt.Sprint(input(failures), " at try ", failures)}
	if kind != "memo" {
		p.Acts = []string{input(failures)}
	}
	p.run = func(ctx context.Context, l *line) (result string, err error) {
		for try := 0; ; try++ {
			at := fmt.Sprint(name, " try ", try)
			answer := func(ctx context.Context) error {
				if try < failures {
					return l.failUntilPassed(ctx, at, semel.Definite(errOverloaded))
				}
				return nil
			}
			if kind == "memo" {
				result, err = l.memo(ctx, name, nil, func(ctx context.Context) (string, error) { return name, answer(ctx) })
			} else {
				result, err = l.call(ctx, LookedUp, name, input(try), answer)
			}
			if !errors.Is(err, errOverloaded) || try == failures {
				return fmt.Sprint(result, " at try ", try), err
			}
			l.goOnFrom(at)
		}
	}
	return p
}

func (g *generator) memo(depth int) Program {
	name, p := g.name(), g.any(depth)
	inner := p.run
	p.Text = fmt.Sprintf("memo(%s){%s}", name, p.Text)
	p.run = func(ctx context.Context, l *line) (string, error) {
		return l.memo(ctx, name, p.Acts, func(ctx context.Context) (string, error) { return inner(ctx, l) })
	}
	return p
}

// failing is a step whose result says how it has failed. It returns only the errors that it must.
func (g *generator) failing(depth int) Program {
	name, how := g.name(), g.IntN(3)
	failure := []error{semel.Definite(errOverloaded), semel.RetryAfter(time.Millisecond, fmt.Errorf("status 503: %w", errDown)), semel.Permanent(errDeclined)}[how]
	p := Program{Text: "call", Result: diagnose(failure)}
	step := func(ctx context.Context, l *line) (string, error) {
		return l.call(ctx, LookedUp, name, name, func(ctx context.Context) error { return l.failUntilPassed(ctx, name, failure) })
	}
	if g.IntN(2) == 0 {
		inner := g.any(depth)
		p.Text, p.Acts = "memo{"+inner.Text+"}", inner.Acts
		if g.names%2 == 0 {
			failure, p.Result = errAborted, diagnose(errAborted)
		}
		step = func(ctx context.Context, l *line) (string, error) {
			return l.memo(ctx, name, inner.Acts, func(ctx context.Context) (string, error) {
				if _, err := inner.run(ctx, l); err != nil {
					return "", err
				}
				return name, l.failUntilPassed(ctx, name, failure)
			})
		}
	}
	p.Text = fmt.Sprintf("%s %s is %s", name, p.Text, p.Result)
	p.run = func(ctx context.Context, l *line) (string, error) {
		result, err := step(ctx, l)
		mustReturn := effect.MustReturn(err) && !errors.Is(err, errAborted)
		if err == nil || mustReturn || errors.Is(err, ErrFlaky) || diagnose(err) == "" {
			return result, err
		}
		l.goOnFrom(name)
		return diagnose(err), nil
	}
	return p
}

// diagnose is empty for a failure that the program has not planned for.
func diagnose(err error) string {
	class, wait := semel.Classify(err)
	switch {
	case errors.Is(err, errOverloaded):
		return "busy"
	case errors.Is(err, errAborted):
		return "aborted"
	case errors.Is(err, errDown):
		return fmt.Sprint("down for ", wait)
	case class == semel.ClassPermanent:
		return "declined"
	}
	return ""
}

func (g *generator) swallow(depth int) Program {
	p := g.failing(depth)
	p.Text = "swallow(" + p.Text + ")"
	return p
}

func (g *generator) fallback(depth int) Program {
	first, second := g.failing(depth), g.any(depth)
	return Program{
		Text: fmt.Sprintf("if(%s){%s}", first.Text, second.Text), Acts: slices.Concat(first.Acts, second.Acts), Result: second.Result,
		run: func(ctx context.Context, l *line) (string, error) {
			result, err := first.run(ctx, l)
			if err != nil || result != first.Result {
				return result, err
			}
			return second.run(ctx, l)
		},
	}
}

func (g *generator) group(depth int) Program {
	parts := make([]Program, 2+g.IntN(2))
	for i := range parts {
		parts[i] = g.any(depth)
	}
	kind := []string{"sequence", "join", "parallel"}[g.IntN(3)]
	if kind == "join" && !g.PutsOff {
		kind = "sequence"
	}
	return combine(kind, parts...)
}

// putOff returns a failure only after other steps, which are often inside a memo.
func (g *generator) putOff(depth int) Program {
	then := []func(int) Program{g.any, g.memo}[g.IntN(2)]
	return combine("join", g.callThat(true), then(depth))
}

// combine runs the parts up to the first error, or past errors that it then joins, or in parallel.
func combine(kind string, parts ...Program) Program {
	var texts, results, acts []string
	for _, part := range parts {
		texts, results, acts = append(texts, part.Text), append(results, part.Result), append(acts, part.Acts...)
	}
	return Program{
		Text: kind + "{" + strings.Join(texts, "; ") + "}", Acts: acts, Result: fmt.Sprint(results),
		run: func(ctx context.Context, l *line) (string, error) {
			if kind == "parallel" {
				return l.parallel(ctx, parts)
			}
			results, errs := make([]string, len(parts)), make([]error, len(parts))
			for i, part := range parts {
				results[i], errs[i] = part.run(ctx, l)
				if effect.MustReturn(errs[i]) || errs[i] != nil && kind == "sequence" {
					break
				}
			}
			return fmt.Sprint(results), errors.Join(errs...)
		},
	}
}
