package main

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"time"

	"github.com/semel/semel/admin"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/effect"
)

// A payout is sent under two keys at the same instant. One must be held as a look-alike,
// which an operator then approves or rejects.
var payouts = &scenario{
	name: "payouts", perShare: 2,
	tables:    `CREATE TABLE payouts (n integer NOT NULL, payment bigint NOT NULL); CREATE INDEX ON payouts (n)`,
	newPlayer: func(r *rig) player { return &payoutOperator{rig: r} },
}

const (
	payoutSubject         = "tasks.desk.payout"
	transfers     service = "transfers"
)

func payOut(provider providerClient) func(context.Context, *consumer.LongTask[task]) (int64, error) {
	transfer := provider.payment("transfer", transfers, refunds)
	transfer.Undo, transfer.UndoLookup = nil, nil // No payout is abandoned.
	transfer.LookAlike = &effect.LookAlike[request]{Window: time.Hour, Exact: func(r request) []string { return []string{strconv.Itoa(r.N)} }}
	return func(ctx context.Context, t *consumer.LongTask[task]) (int64, error) {
		payment, err := transfer.Do(ctx, "payout", request{N: t.Data.N})
		if err != nil && !errors.Is(err, effect.ErrRejected) {
			return 0, err
		}
		return payment, insert(ctx, t, `INSERT INTO payouts VALUES ($1, $2)`, t.Data.N, payment)
	}
}

func decisionOn(n int) admin.Action { return []admin.Action{admin.Approve, admin.Reject}[n%2] }

type payoutOperator struct {
	*rig
	// firstHeld is when the operator first saw a call held, before deciding on it.
	firstHeld notebook[time.Time]
}

func (o *payoutOperator) play(ctx context.Context, n int) error {
	scope := "payee-" + strconv.Itoa(n)
	if err := o.send(ctx, letter{payoutSubject, scope, scope + "-a", n}, letter{payoutSubject, scope, scope + "-b", n}); err != nil {
		return err
	}
	var firstHeld time.Time
	defer func() { o.firstHeld.write(n, firstHeld) }()
	// If the provider refuses the first call, its retry may be held in turn.
	return o.operate(ctx, func(ctx context.Context, operator *admin.Admin) error {
		held, err := operator.Effects(ctx, admin.Filter{Scope: &scope, Reason: "look_alike"}, admin.Page{})
		if err != nil {
			return err
		}
		for _, call := range held.Items {
			if firstHeld.IsZero() {
				firstHeld = time.Now()
			}
			if _, err := operator.Do(ctx, admin.Request{Action: decisionOn(n), Filter: admin.Filter{Refs: []string{call.Ref}}, Actor: "torture"}); err != nil {
				return err
			}
		}
		var ended int
		err = o.pool.QueryRow(ctx, `SELECT count(*) FROM payouts WHERE n = $1`, n).Scan(&ended)
		if err == nil && ended < 2 {
			err = fmt.Errorf("%d of its two tasks have ended", ended)
		}
		return err
	})
}

func (o *payoutOperator) judge(ctx context.Context, plays int, log providerLog, v *verdict) error {
	rows, err := rowsByNumber(ctx, o.rig, `SELECT n, payment FROM payouts`, nonceRow.number)
	if err != nil {
		return err
	}
	decided := map[admin.Action]int{}
	for n := range plays {
		v.judgePayout(n, len(rows[n]), log[transfers][n], o.firstHeld.pages[n])
		decided[decisionOn(n)]++
	}
	v.saw("Look-alikes that were held and approved", decided[admin.Approve])
	v.saw("Look-alikes that were held and rejected", decided[admin.Reject])
	return nil
}

func (v *verdict) judgePayout(n, rows int, paid []entry, firstHeld time.Time) {
	want := 1
	if decisionOn(n) == admin.Approve {
		want = 2
	}
	switch {
	case rows != 2:
		v.violated(g1, "payout", n, "its two keys have %d rows", rows)
	case firstHeld.IsZero():
		v.violated("LookAlike", "payout", n, "neither call was held")
	case len(paid) > want:
		v.violated(g4, "payout", n, "it was paid %d times, not %d", len(paid), want)
	case len(paid) < want:
		v.violated("LookAlike", "payout", n, "it was paid %d times, not %d", len(paid), want)
	case want == 2 && paid[1].at.Before(firstHeld):
		v.violated("LookAlike", "payout", n, "it was paid twice before anybody had approved")
	}
}
