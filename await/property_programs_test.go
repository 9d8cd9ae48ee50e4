package await_test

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
	"github.com/semel/semel/internal/kit/probe"
)

// Every program returns errFlaky, and goes on from the others.
var errFlaky, errOverloaded, errDown, errDeclined = errors.New("flaky"), errors.New("busy"), errors.New("down"), errors.New("declined")

// program is a piece of a handler. Its acts and result are what it does when each step is
// taken once, in one run, and no provider is flaky.
type program struct {
	text   string
	run    func(ctx context.Context, l *line) (string, error)
	acts   []string
	result string
}

type generator struct {
	*rand.Rand
	names int
}

func generate(seed uint64) program {
	g := &generator{Rand: rand.New(rand.NewPCG(seed, 25))}
	return g.group(2)
}

func (g *generator) name() string {
	g.names++
	return fmt.Sprint("s", g.names)
}

func (g *generator) any(depth int) program {
	leaves := []func() program{g.call, g.call, g.ask, g.sleep, g.emit, g.child, g.retry, g.approval, g.listen, g.transact, g.tools}
	if depth == 0 || g.IntN(3) == 0 {
		return leaves[g.IntN(len(leaves))]()
	}
	nested := []func(int) program{g.group, g.group, g.memo, g.swallow, g.fallback, g.fallback, g.putOff}
	return nested[g.IntN(len(nested))](depth - 1)
}

func (g *generator) call() program { return g.callThat(g.IntN(3) == 0) }

func (g *generator) callThat(flaky bool) program {
	name, via := g.name(), lookedUp
	if g.IntN(8) == 0 {
		via = blind
	}
	return program{
		text: fmt.Sprintf("%s(%s flaky=%t)", via, name, flaky), acts: []string{name}, result: name,
		run: func(ctx context.Context, l *line) (string, error) {
			name := l.deployed(name)
			return l.call(ctx, via, name, name, func() error { return l.flakeOnce(name, flaky) })
		},
	}
}

func (g *generator) ask() program {
	name, flaky := g.name(), g.IntN(3) == 0
	return program{
		text: fmt.Sprintf("ask(%s flaky=%t)", name, flaky), result: name,
		run: func(ctx context.Context, l *line) (string, error) {
			return l.memo(ctx, name, nil, func(context.Context) (string, error) { return name, l.flakeOnce(name, flaky) })
		},
	}
}

func (g *generator) sleep() program {
	name := g.name()
	return program{text: "sleep(" + name + ")", run: func(ctx context.Context, l *line) (string, error) {
		return "", l.after(await.Sleep(ctx, name, 30*time.Millisecond))
	}}
}

func (g *generator) emit() program {
	name := g.name()
	return program{text: "emit(" + name + ")", acts: []string{name}, run: func(ctx context.Context, l *line) (string, error) {
		return "", l.afterAct(name, await.Emit(ctx, name, "events."+l.key, []byte(name)))
	}}
}

func (g *generator) child() program {
	name := g.name()
	return program{text: "child(" + name + ")", acts: []string{name}, result: name, run: func(ctx context.Context, l *line) (string, error) {
		child := await.Start[string](ctx, name, "tasks.part", errand{l.number, name})
		result, err := child.Result(ctx)
		if err == nil || errors.Is(err, await.ErrWaiting) && l.hasSent(name) {
			_ = l.afterAct(name, nil)
		}
		return result, err
	}}
}

// approval is also waited for by the task's next hop, which must get an answer of its own.
func (g *generator) approval() program {
	name := g.name()
	return program{text: "approval(" + name + ")", result: name + " first", run: func(ctx context.Context, l *line) (string, error) {
		answer, err := l.approval(ctx, name, "first")
		return answer, l.after(err)
	}}
}

// listen reads two messages from a mailbox, the first of them inside a memo.
func (g *generator) listen() program {
	name := g.name()
	return program{text: "listen(" + name + ")", result: "one two", run: func(ctx context.Context, l *line) (string, error) {
		next := func(ctx context.Context) (string, error) {
			said, err := l.next(ctx, name, "one", "two")
			return said, l.after(err)
		}
		first, err := l.memo(ctx, name, nil, next)
		if err != nil {
			return "", err
		}
		second, err := next(ctx)
		return first + " " + second, err
	}}
}

func (g *generator) transact() program {
	name := g.name()
	return program{text: "transact(" + name + ")", acts: []string{name}, result: name, run: func(ctx context.Context, l *line) (string, error) {
		result, err := effect.Transact(probe.With(ctx, l.outsideTransaction), name, func(ctx context.Context, tx pgx.Tx) (string, error) {
			_, err := tx.Exec(ctx, `INSERT INTO notes VALUES ($1, $2)`, l.key, name)
			return name, err
		})
		return result, l.afterAct(name, err)
	}}
}

// tools is a model that asks for the same thing twice, and gets it twice.
func (g *generator) tools() program {
	name := g.name()
	acts := []string{name + " call 1", name + " call 2"}
	return program{text: "tools(" + name + ")", acts: acts, result: fmt.Sprint(acts), run: func(ctx context.Context, l *line) (string, error) {
		var results []string
		for _, act := range acts {
			result, err := effect.Tool(ctx, l.effect(lookedUp, act, func() error { return nil }), name)
			if err := l.afterAct(act, err); err != nil {
				return "", err
			}
			results = append(results, result)
		}
		return fmt.Sprint(results), nil
	}}
}

// retry fails once or twice under one name, and then succeeds.
func (g *generator) retry() program {
	name, failures, kind := g.name(), 1+g.IntN(2), []string{"memo", "same input", "other input"}[g.IntN(3)]
	input := func(try int) string {
		if kind == "other input" {
			return fmt.Sprint(name, " draft ", try)
		}
		return name
	}
	p := program{text: fmt.Sprintf("retry(%s, %s, %d)", name, kind, failures), result: fmt.Sprint(input(failures), " at try ", failures)}
	if kind != "memo" {
		p.acts = []string{input(failures)}
	}
	p.run = func(ctx context.Context, l *line) (result string, err error) {
		for try := 0; ; try++ {
			at := fmt.Sprint(name, " try ", try)
			answer := func() error {
				if try < failures {
					return l.failUntilPassed(at, semel.Definite(errOverloaded))
				}
				return nil
			}
			if kind == "memo" {
				result, err = l.memo(ctx, name, nil, func(context.Context) (string, error) { return name, answer() })
			} else {
				result, err = l.call(ctx, lookedUp, name, input(try), answer)
			}
			if !errors.Is(err, errOverloaded) || try == failures {
				return fmt.Sprint(result, " at try ", try), err
			}
			l.goOnFrom(at)
		}
	}
	return p
}

func (g *generator) memo(depth int) program {
	name, p := g.name(), g.any(depth)
	inner := p.run
	p.text = fmt.Sprintf("memo(%s){%s}", name, p.text)
	p.run = func(ctx context.Context, l *line) (string, error) {
		return l.memo(ctx, name, p.acts, func(ctx context.Context) (string, error) { return inner(ctx, l) })
	}
	return p
}

// failing is a step whose result says how it has failed. It returns only the errors that it must.
func (g *generator) failing(depth int) program {
	name, how := g.name(), g.IntN(3)
	failure := []error{semel.Definite(errOverloaded), semel.RetryAfter(time.Millisecond, fmt.Errorf("status 503: %w", errDown)), semel.Permanent(errDeclined)}[how]
	p := program{text: "call", result: diagnose(failure)}
	step := func(ctx context.Context, l *line) (string, error) {
		return l.call(ctx, lookedUp, name, name, func() error { return l.failUntilPassed(name, failure) })
	}
	if g.IntN(2) == 0 {
		inner := g.any(depth)
		p.text, p.acts = "memo{"+inner.text+"}", inner.acts
		step = func(ctx context.Context, l *line) (string, error) {
			return l.memo(ctx, name, inner.acts, func(ctx context.Context) (string, error) {
				if _, err := inner.run(ctx, l); err != nil {
					return "", err
				}
				return name, l.failUntilPassed(name, failure)
			})
		}
	}
	p.text = fmt.Sprintf("%s %s is %s", name, p.text, p.result)
	p.run = func(ctx context.Context, l *line) (string, error) {
		result, err := step(ctx, l)
		if err == nil || effect.MustReturn(err) || errors.Is(err, errFlaky) {
			return result, err
		}
		l.goOnFrom(name)
		return diagnose(err), nil
	}
	return p
}

func diagnose(err error) string {
	class, wait := semel.Classify(err)
	switch {
	case errors.Is(err, errOverloaded):
		return "busy"
	case errors.Is(err, errDown):
		return fmt.Sprint("down for ", wait)
	case class == semel.ClassPermanent:
		return "declined"
	}
	return err.Error()
}

func (g *generator) swallow(depth int) program {
	p := g.failing(depth)
	p.text = "swallow(" + p.text + ")"
	return p
}

func (g *generator) fallback(depth int) program {
	first, second := g.failing(depth), g.any(depth)
	return program{
		text: fmt.Sprintf("if(%s){%s}", first.text, second.text), acts: slices.Concat(first.acts, second.acts), result: second.result,
		run: func(ctx context.Context, l *line) (string, error) {
			result, err := first.run(ctx, l)
			if err != nil || result != first.result {
				return result, err
			}
			return second.run(ctx, l)
		},
	}
}

func (g *generator) group(depth int) program {
	parts := make([]program, 2+g.IntN(2))
	for i := range parts {
		parts[i] = g.any(depth)
	}
	return combine([]string{"sequence", "join", "parallel"}[g.IntN(3)], parts...)
}

// putOff returns a failure only after other steps, which are often inside a memo.
func (g *generator) putOff(depth int) program {
	then := []func(int) program{g.any, g.memo}[g.IntN(2)]
	return combine("join", g.callThat(true), then(depth))
}

// combine runs the parts up to the first error, or past errors that it then joins, or in parallel.
func combine(kind string, parts ...program) program {
	var texts, results, acts []string
	for _, part := range parts {
		texts, results, acts = append(texts, part.text), append(results, part.result), append(acts, part.acts...)
	}
	return program{
		text: kind + "{" + strings.Join(texts, "; ") + "}", acts: acts, result: fmt.Sprint(results),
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
