package effect_test

import (
	"context"
	"errors"
	"strings"
	"sync"
	"time"

	"github.com/semel/semel"
	"github.com/semel/semel/effect"
)

type charge struct {
	Customer string `json:"customer"`
	Cents    int    `json:"cents"`
	Note     string `json:"note"`
}

type receipt struct {
	Reference string `json:"reference"`
	Cents     int    `json:"cents"`
}

type charger = effect.Effect[charge, receipt]

var ten = charge{Customer: "c1", Cents: 1000}

const (
	timeout = 10 * time.Minute
	settle  = 10 * time.Minute
	// settled is long enough for a call to have timed out and settled.
	settled = timeout + settle + time.Second
)

var (
	errBusy     = errors.New("503")
	errDeclined = errors.New("402")
	errReset    = errors.New("connection reset")
)

// answer is how the provider treats one call.
type answer struct {
	applies bool
	err     error
}

var (
	works       = answer{applies: true}
	busy        = answer{err: semel.Definite(errBusy)}
	declines    = answer{err: semel.Permanent(errDeclined)}
	losesReply  = answer{applies: true, err: errReset}
	losesCall   = answer{err: errReset}
	everyAnswer = []answer{works, busy, declines, losesReply, losesCall}
)

// provider does not deduplicate. It follows a script, and after that works.
type provider struct {
	mu      sync.Mutex
	script  []answer
	asked   []string
	applied map[string]int // by reference
}

func newProvider() *provider { return &provider{applied: map[string]int{}} }

func (p *provider) next(script ...answer) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.script = script
}

func (p *provider) note(what string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.asked = append(p.asked, what)
}

func (p *provider) history() string {
	p.mu.Lock()
	defer p.mu.Unlock()
	return strings.Join(p.asked, " ")
}

func (p *provider) serve(what, reference string) error {
	p.note(what)
	p.mu.Lock()
	defer p.mu.Unlock()
	a := works
	if len(p.script) > 0 {
		a, p.script = p.script[0], p.script[1:]
	}
	if a.applies {
		p.applied[reference]++
	}
	return a.err
}

func (p *provider) times(reference string) int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.applied[reference]
}

func (p *provider) status(reference string) effect.Status {
	p.note("lookup")
	if p.times(reference) > 0 {
		return effect.Done
	}
	return effect.Absent
}

// blind is an effect that nothing but a person can settle.
func (p *provider) blind() charger {
	return charger{
		Name: "charge", Timeout: timeout, Settle: settle, PauseAfter: 1000,
		Call: func(_ context.Context, reference string, in charge) (receipt, error) {
			return receipt{reference, in.Cents}, p.serve("call", reference)
		},
	}
}

func (p *provider) withLookup() charger {
	e := p.blind()
	e.Lookup = func(_ context.Context, reference string, in charge) (receipt, effect.Status, error) {
		return receipt{reference, in.Cents}, p.status(reference), nil
	}
	return e
}

func (p *provider) withWindow(window time.Duration) charger {
	e := p.blind()
	e.KeyWindow = window
	return e
}

// finding has a Lookup that always gives the same answer.
func (p *provider) finding(status effect.Status, err error) charger {
	e := p.blind()
	e.Lookup = func(context.Context, string, charge) (receipt, effect.Status, error) { return receipt{}, status, err }
	return e
}

func (p *provider) cleanup(context.Context, string, charge) error {
	p.note("cleanup")
	return nil
}
