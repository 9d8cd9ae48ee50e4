// Package programs generates agents: handlers made of memos, effects, transactions, fallbacks,
// retried tools, loops of approvals, mailboxes, children and branches. Each knows what it must
// do, however often it is rerun. The journal's property test and the torture test run them.
package programs

import (
	"context"
	"errors"
	"slices"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/effect"
	"github.com/semel/semel/tasks"
)

// The two effects. Only the first can find out whether a call took effect.
const (
	LookedUp = "call"
	Blind    = "blind"
)

// The subjects of a program's children and events. Their payload is an [Errand], and a child must return its name.
const (
	ChildSubject = "tasks.part"
	EventSubject = "events.acts"
)

// Table takes the rows of a program's transactions.
const Table = `CREATE TABLE notes (n integer NOT NULL, name text NOT NULL)`

// ErrFlaky is the failure that every program returns, so that the step is tried again.
var ErrFlaky = errors.New("flaky")

// Program is a handler, or a piece of one.
type Program struct {
	Text string
	// Acts names its calls, transactions, children and events. They and Result are what it does
	// when each step is taken once, in one run, and no provider is flaky.
	Acts   []string
	Result string

	run func(ctx context.Context, l *line) (string, error)
}

// Run is one run of the task with this number. drill may be nil.
func (p Program) Run(ctx context.Context, number int, world World, drill Drill) (string, error) {
	if drill == nil {
		drill = noDrill{}
	}
	return p.run(ctx, &line{number: number, world: world, drill: drill})
}

// Compare returns the acts that took effect more than once, those that lie on another path, and those that are missing.
func (p Program) Compare(acts []string) (doubled, foreign, lost []string) {
	for i, act := range acts {
		switch {
		case slices.Contains(acts[:i], act):
			doubled = append(doubled, act)
		case !slices.Contains(p.Acts, act):
			foreign = append(foreign, act)
		}
	}
	return doubled, foreign, slices.DeleteFunc(slices.Clone(p.Acts), func(act string) bool { return slices.Contains(acts, act) })
}

// World is all that lies outside one task: its providers, and the people who answer it.
type World interface {
	// Effect returns the effect called via. Its call carries out act and returns it, unless answer fails.
	Effect(via, act string, answer func(context.Context) error) effect.Effect[string, string]
	// Flakes is true the first time that it is asked about a step.
	Flakes(ctx context.Context, step string) bool
	// Recover is called when a step has succeeded after a failure. That is the worst time for
	// a provider to recover, since a rerun that tried it again would take a second path.
	Recover(failure string, afterMemo bool)
	HasRecovered(ctx context.Context, failure string) bool
	// Ask is called in each run that has to wait for the answer.
	Ask(Question) error
}

// Question is a signal or a mailbox that a program waits for.
type Question struct {
	Name      string
	IsMailbox bool
}

// FirstAnswer is the id of the answers that a program expects.
const FirstAnswer = "first"

// messages is what each mailbox is sent.
var messages = []string{"one", "two"}

// Answer sends the signal with this id, or all the mailbox's messages. It can be repeated.
func (q Question) Answer(ctx context.Context, client *tasks.Client, key, id string) error {
	if !q.IsMailbox {
		_, err := client.SignalWithID(ctx, nil, key, q.Name, id, q.Name+" "+id)
		return err
	}
	for _, message := range messages {
		if _, err := client.Send(ctx, nil, key, q.Name, message, message); err != nil {
			return err
		}
	}
	return nil
}

// Errand is an act of the task with the number N.
type Errand struct {
	N    int    `json:"n"`
	Name string `json:"name"`
}

// Note writes it to the [Table], and returns its name.
func (e Errand) Note(ctx context.Context, tx pgx.Tx) (string, error) {
	_, err := tx.Exec(ctx, `INSERT INTO notes VALUES ($1, $2)`, e.N, e.Name)
	return e.Name, err
}
