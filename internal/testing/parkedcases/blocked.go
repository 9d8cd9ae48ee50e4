package parkedcases

import (
	"context"
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/testing/testenv"
)

// Block starts a worker with one ordering key, and leaves three tasks of the scope
// "acme" behind the dead task "post-0". config comes from [Lab.Config].
func (l *Lab) Block(config consumer.Config, orderingKey string) (stop func()) {
	l.t.Helper()
	config.OrderingKey = func(consumer.Message) (string, error) { return orderingKey, nil }
	w, err := consumer.New(config)
	l.must(err)
	subject := "tasks." + config.Name + ".post"
	consumer.Handle(w, subject, func(context.Context, pgx.Tx, *consumer.Task[int]) (int, error) {
		return 0, semel.Permanent(errors.New("the account is closed"))
	})
	ctx := semel.NewContext(l.t.Context(), semel.Identity{Scope: "acme"})
	for n := range 4 {
		l.must(consumer.Submit(ctx, l.JS, subject, fmt.Sprint("post-", n), n))
	}
	stop = l.Run(l.t.Context(), w)
	testenv.Eventually(l.t, "the ordering key to be blocked", func() bool {
		return l.Count(`SELECT count(*) FROM semel.task_pending WHERE track IN (SELECT track FROM semel.task_pending WHERE state = 'dead')`) == 4
	})
	return stop
}
