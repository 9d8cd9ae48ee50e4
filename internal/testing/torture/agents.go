package main

import (
	"context"
	"math/rand/v2"
	"strconv"
	"sync"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/consumer"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/internal/dev/demo/provider"
	"github.com/semel/semel/internal/testing/programs"
)

// The services of generated agents. Their customer is a task's number and the name of one of its steps.
const (
	// Calls to these two are acts. No handler looks up those to the second.
	lookedUpActs service = "acts/" + programs.LookedUp
	blindActs    service = "acts/" + programs.Blind

	// The provider keeps what must outlive a worker: which steps have been flaky, which
	// failures are over, and what an agent waits for.
	flakeNotes    service = "notes/flakes"
	recoveryNotes service = "notes/recoveries"
	probeNotes    service = "notes/probes"
	signalNotes   service = "notes/signals"
	mailboxNotes  service = "notes/mailboxes"
)

// program returns what an agent runs. Each rerun costs as much as dozens of short tasks, so most
// are brief. One in five has several such parts, and a few are as large as those of the property test.
func (t task) program() programs.Program {
	shape := programs.Shape{Depth: 1, IsBrief: t.Seed%5 != 0}
	if t.Seed%40 == 0 {
		shape.Depth++
	}
	return programs.Generate(uint64(t.Seed), shape)
}

func (c providerClient) runAgent(ctx context.Context, t *consumer.LongTask[task]) (string, error) {
	result, err := t.Data.program().Run(ctx, t.Data.N, &agentWorld{provider: c, n: t.Data.N}, nil)
	if err != nil {
		return "", err
	}
	e := event{N: t.Data.N, Nonce: rand.Int64()}
	t.Emit("done", eventSubject(e.N), e)
	return result, insert(ctx, t, `INSERT INTO agents (n, nonce, attempt, result) VALUES ($1, $2, $3, $4)`, e.N, e.Nonce, t.Attempt, result)
}

func runChild(ctx context.Context, tx pgx.Tx, t *consumer.Task[programs.Errand]) (string, error) {
	return t.Data.Note(ctx, tx)
}

// agentWorld is the provider, as one run of an agent sees it.
type agentWorld struct {
	provider providerClient
	n        int
	// recovered has the failures of whose end this run has told the provider.
	recovered sync.Map
}

func (w *agentWorld) order(step string) provider.Order {
	return provider.Order{Customer: strconv.Itoa(w.n) + " " + step}
}

func (w *agentWorld) Effect(via, act string, answer func(context.Context) error) effect.Effect[string, string] {
	to := "acts/" + via
	e := effect.Effect[string, string]{Name: via, Timeout: callTimeout, Settle: settle, Call: func(ctx context.Context, reference, _ string) (string, error) {
		if err := answer(ctx); err != nil {
			return "", err
		}
		_, err := w.provider.Pay(ctx, to, reference, w.order(act))
		return act, err
	}}
	if via == programs.LookedUp {
		e.Lookup = func(ctx context.Context, reference, _ string) (string, effect.Status, error) {
			_, status, err := w.provider.LookUp(ctx, to, reference)
			return act, status, err
		}
	}
	return e
}

func (w *agentWorld) note(ctx context.Context, to service, step string) (provider.Receipt, error) {
	return w.provider.Pay(ctx, string(to), "", w.order(step))
}

func (w *agentWorld) Flakes(ctx context.Context, step string) bool {
	noted, err := w.note(ctx, flakeNotes, step)
	return err == nil && noted.Nth == 1
}

func (w *agentWorld) HasRecovered(ctx context.Context, failure string) bool {
	_, err := w.note(ctx, probeNotes, failure)
	return err == nil
}

// Recover ignores a memo. A crash may lose that, and the step before it is then rightly tried again.
func (w *agentWorld) Recover(failure string, afterMemo bool) {
	if afterMemo {
		return
	}
	if _, told := w.recovered.LoadOrStore(failure, true); !told {
		_ = w.tell(recoveryNotes, failure) // The provider only stays down for longer.
	}
}

func (w *agentWorld) Ask(q programs.Question) error {
	if q.IsMailbox {
		return w.tell(mailboxNotes, q.Name)
	}
	return w.tell(signalNotes, q.Name)
}

// tell outlasts the run, since a task that is parked does not ask again.
func (w *agentWorld) tell(to service, step string) error {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	return insist(ctx, func(ctx context.Context) error {
		_, err := w.note(ctx, to, step)
		return err
	})
}
