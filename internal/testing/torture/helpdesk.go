package main

import (
	"context"
	"fmt"
	"sync/atomic"

	"golang.org/x/sync/errgroup"

	"github.com/semel/semel/internal/testing/programs"
	"github.com/semel/semel/tasks"
)

// question is what the n-th task waits for.
type question struct {
	programs.Question
	n int
}

// helpdesk answers the agents' questions.
type helpdesk struct {
	// The feed's pace keeps the questions far fewer than there is room for.
	questions  chan question
	unanswered atomic.Int64
}

func newHelpdesk() *helpdesk { return &helpdesk{questions: make(chan question, 1<<16)} }

func (h *helpdesk) ask(q question) {
	h.unanswered.Add(1)
	h.questions <- q
}

func (r *rig) answerQuestions(ctx context.Context) error {
	client, err := tasks.New(tasks.Config{Pool: r.pool})
	if err != nil {
		return err
	}
	answering, ctx := errgroup.WithContext(ctx)
	answering.SetLimit(maxOpenPlays)
	for {
		select {
		case <-ctx.Done():
			return answering.Wait()
		case q := <-r.helpdesk.questions:
			answering.Go(func() error {
				defer r.helpdesk.unanswered.Add(-1)
				bounded, cancel := context.WithTimeout(ctx, patience)
				defer cancel()
				err := insist(bounded, func(ctx context.Context) error {
					return q.Answer(ctx, client, task{N: q.n}.key(), programs.FirstAnswer)
				})
				if err != nil && ctx.Err() == nil {
					return fmt.Errorf("answer %s of task %d: %w", q.Name, q.n, err)
				}
				return nil
			})
		}
	}
}
