package sqltx

import (
	"context"
	"errors"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
)

// patience bounds the end of a savepoint, for which database/sql has no context.
const patience = 10 * time.Second

var (
	errRolledBack = semel.Permanent(errors.New("semel: the *sql.Tx of a task was rolled back, but its handler returned no error; " +
		"return one, or undo a part with a transaction of sqltx.DB"))
	errLeftOpen = semel.Permanent(errors.New("semel: the handler returned while a transaction of sqltx.DB was open; commit it or roll it back"))
	errInUse    = errors.New("semel: the handler returned while a statement of database/sql was running")
)

// loan is a transaction that Semel has lent to the user's code.
type loan interface {
	// OnReturn has check called when that code returns. Its error keeps the transaction from committing.
	OnReturn(check func() error)
}

// session is one use of a transaction through database/sql. That package calls a driver from
// goroutines of its own, also after the handler has returned, so all use goes through do.
type session struct {
	tx pgx.Tx
	// turn holds a value while tx or the fields below are in use.
	turn     chan struct{}
	returned bool
	// depth counts the open savepoints.
	depth      int
	rolledBack bool
}

func newSession(tx pgx.Tx) *session { return &session{tx: tx, turn: make(chan struct{}, 1)} }

func (s *session) do(ctx context.Context, use func() error) error {
	select {
	case s.turn <- struct{}{}:
	case <-ctx.Done():
		return ctx.Err()
	}
	defer func() { <-s.turn }()
	if s.returned {
		return pgx.ErrTxClosed
	}
	return use()
}

func (s *session) doDetached(use func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	return s.do(ctx, func() error { return use(ctx) })
}

// whenReturned ends the session with the handler. With a transaction that is not Semel's, its
// owner ends what Tx or DB has given.
func (s *session) whenReturned(release func()) {
	lent, ok := s.tx.(loan)
	if !ok {
		return
	}
	lent.OnReturn(func() error {
		defer release()
		verdict := errInUse
		_ = s.doDetached(func(context.Context) error { // Its failure leaves that verdict.
			s.returned, verdict = true, s.unfinished()
			return nil
		})
		return verdict
	})
}

func (s *session) unfinished() error {
	switch {
	case s.rolledBack:
		return errRolledBack
	case s.depth > 0:
		return errLeftOpen
	}
	return nil
}
