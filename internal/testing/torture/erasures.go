package main

import (
	"context"
	"errors"
	"math/rand/v2"
	"strconv"

	"golang.org/x/sync/errgroup"

	"github.com/semel/semel"
	"github.com/semel/semel/admin"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/effect"
)

// An erasure takes a customer's scope as soon as its tasks have answered, when their
// messages may still be unsent. Their duplicates must then neither run nor get the result.
var erasures = &scenario{
	// Erasing reads all sent messages, so it is rare, and takes many keys.
	name: "erasures", perShare: 0.2,
	tables:    `CREATE TABLE profiles (n integer NOT NULL, nonce bigint NOT NULL)`,
	newPlayer: func(r *rig) player { return &eraser{rig: r} },
}

const (
	profileSubject, savedSubject = "tasks.desk.profile", "events.saved"
	profilesPerErasure           = 10
)

func saveProfile(ctx context.Context, t *consumer.LongTask[task]) (int64, error) {
	nonce, err := effect.Memo(ctx, "secret", func(context.Context) (int64, error) { return rand.Int64(), nil })
	if err != nil {
		return 0, err
	}
	t.Emit("saved", savedSubject, event{N: t.Data.N, Nonce: nonce})
	return nonce, insert(ctx, t, `INSERT INTO profiles VALUES ($1, $2)`, t.Data.N, nonce)
}

type eraser struct {
	*rig
	before, after notebook[answer]
}

func (e *eraser) play(ctx context.Context, customer int) error {
	scope := "customer-" + strconv.Itoa(customer)
	submitAll := func(told *notebook[answer]) {
		var asking errgroup.Group
		for i := range profilesPerErasure {
			n := customer*profilesPerErasure + i
			asking.Go(func() error {
				value, err := ask[int64](semel.WithScope(ctx, scope), e.rig, profileSubject, "profile-"+strconv.Itoa(n), task{N: n})
				told.write(n, answer{value, err})
				return nil
			})
		}
		_ = asking.Wait() // The errors are answers.
	}
	submitAll(&e.before)
	err := e.operate(ctx, func(ctx context.Context, operator *admin.Admin) error {
		_, err := operator.Erase(ctx, admin.EraseRequest{Scope: scope, WholeScope: true, Actor: "torture"})
		return err
	})
	if err != nil {
		return err
	}
	submitAll(&e.after)
	return ctx.Err()
}

// nonceRow is a row of a table that has no other columns.
type nonceRow struct {
	N     int
	Nonce int64
}

func (r nonceRow) number() int { return r.N }

func (e *eraser) judge(ctx context.Context, plays int, _ providerLog, v *verdict) error {
	rows, err := rowsByNumber(ctx, e.rig, `SELECT n, nonce FROM profiles`, nonceRow.number)
	if err != nil {
		return err
	}
	events := map[int]int{}
	if err := e.read(ctx, eventsStream, savedSubject, func(m message) { events[m.N]++ }); err != nil {
		return err
	}
	for n := range plays * profilesPerErasure {
		v.judgeProfile(n, rows[n], e.before.pages[n], e.after.pages[n])
		// An erased message cannot be republished to a broker that has lost it.
		if events[n] > 1 || events[n] == 0 && len(e.losses) == 0 {
			v.violated(g3, "profile", n, "it has %d events", events[n])
		}
	}
	v.saw("Keys that were erased, and sent again", len(rows))
	return nil
}

func (v *verdict) judgeProfile(n int, rows []nonceRow, before, after answer) {
	switch {
	case !v.committedOnce("profile", n, len(rows)):
	case !before.is(rows[0].Nonce):
		v.violated(g5, "profile", n, "its result is %d, and its caller was told %v", rows[0].Nonce, before)
	case !errors.Is(after.err, semel.ErrErased):
		v.violated("Erasure", "profile", n, "it was erased, and a duplicate was told %v", after)
	}
}
