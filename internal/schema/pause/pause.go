// Package pause has what an operator has paused, and each process's view of that.
//
// A pause is only a row. The queue's poll passes over the tasks that it covers, a worker looks
// at its view before each handler, and the journal before each call.
package pause

import (
	"cmp"
	"fmt"
	"regexp"
	"time"

	"github.com/semel/semel/internal/kit/text"
)

// Kind is what a pause stops.
type Kind string

// The kinds.
const (
	Consumer Kind = "consumer"
	Scope    Kind = "scope"
	Subject  Kind = "subject"
	Effect   Kind = "effect"
)

// Kinds lists them.
func Kinds() []Kind { return []Kind{Consumer, Scope, Subject, Effect} }

// Target names a pause.
type Target struct {
	Kind Kind
	// Consumer is empty for an effect that is paused in all.
	Consumer string
	// Name is that of the scope, subject or effect.
	Name string
}

func (t Target) String() string {
	switch {
	case t.Kind == Consumer:
		return "the consumer " + t.Consumer
	case t.Consumer == "":
		return fmt.Sprintf("the %s %s", t.Kind, t.Name)
	}
	return fmt.Sprintf("the %s %s of %s", t.Kind, t.Name, t.Consumer)
}

// Pause is a row of task_pauses.
type Pause struct {
	Target
	// Pattern is a subject as a regular expression.
	Pattern     string
	Actor, Note string
	Since       time.Time
}

// List is the pauses of one consumer at one moment. It does not change.
type List struct {
	All []Pause

	asked    time.Time
	named    map[Target]*Pause // without their Consumer
	subjects map[*Pause]*regexp.Regexp
}

func newList(all []Pause, asked time.Time) (l *List, err error) {
	l = &List{All: all, asked: asked, named: map[Target]*Pause{}, subjects: map[*Pause]*regexp.Regexp{}}
	for i := range all {
		p := &all[i]
		if p.Kind != Subject {
			l.named[Target{Kind: p.Kind, Name: p.Name}] = p
		} else if l.subjects[p], err = regexp.Compile(p.Pattern); err != nil {
			return nil, fmt.Errorf("the pause of %s: %w", p.Target, err)
		}
	}
	return l, nil
}

// OfConsumer returns the pause of the whole consumer, or nil.
func (l *List) OfConsumer() *Pause { return l.named[Target{Kind: Consumer}] }

// OfEffect returns the pause of an effect, or nil.
func (l *List) OfEffect(name string) *Pause { return l.named[Target{Kind: Effect, Name: name}] }

// OfTask returns a pause that keeps a task from running, or nil. It must agree with [Covers].
func (l *List) OfTask(scope, subject string) *Pause {
	if len(l.All) == 0 {
		return nil
	}
	for p, pattern := range l.subjects {
		if pattern.MatchString(text.Safe(subject)) {
			return p
		}
	}
	return cmp.Or(l.OfConsumer(), l.named[Target{Kind: Scope, Name: scope}])
}
