package main

import (
	"context"
	"errors"
	"strconv"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
	"github.com/semel/semel/admin"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/kit/pace"
	"github.com/semel/semel/internal/schema/pause"
	"github.com/semel/semel/outbox"
)

// Two coupons are sent to a scope that is paused. One expires in the pause and must never
// run. The other must run once, after it.
var coupons = &scenario{
	name: "coupons", perShare: 1,
	tables:    `CREATE TABLE coupons (n integer NOT NULL, key text NOT NULL, ran_at timestamptz NOT NULL)`,
	newPlayer: func(r *rig) player { return &couponSender{rig: r} },
}

const (
	shortCouponSubject, longCouponSubject = "tasks.desk.coupon", "tasks.desk.voucher"
	lastingCoupon, fleetingCoupon         = "lasting", "fleeting"
	couponPause                           = time.Second
)

func registerCoupons(w *consumer.Worker) {
	const redeem = `INSERT INTO coupons VALUES ($1, $2, $3)`
	consumer.Handle(w, shortCouponSubject, func(ctx context.Context, tx pgx.Tx, t *consumer.Task[task]) (int, error) {
		_, err := tx.Exec(ctx, redeem, t.Data.N, t.Key, time.Now())
		return t.Data.N, err
	})
	consumer.HandleLong(w, longCouponSubject, func(ctx context.Context, t *consumer.LongTask[task]) (int, error) {
		return t.Data.N, insert(ctx, t, redeem, t.Data.N, t.Key, time.Now())
	})
}

// couponTrace has what the senders of a play were told, and a time before its pause ended.
type couponTrace struct {
	lasting, fleeting error
	pausedAt          time.Time
}

type couponSender struct {
	*rig
	told notebook[couponTrace]
}

func (s *couponSender) play(ctx context.Context, n int) error {
	scope := admin.PauseRequest{Consumer: "desk", Scope: "coupons-" + strconv.Itoa(n), Actor: "torture", Force: true}
	change := func(do func(*admin.Admin, context.Context, admin.PauseRequest) (*admin.PauseResult, error)) error {
		return s.operate(ctx, func(ctx context.Context, a *admin.Admin) error {
			_, err := do(a, ctx, scope)
			return err
		})
	}
	if err := change((*admin.Admin).Pause); err != nil {
		return err
	}
	pace.Sleep(ctx, pause.HeededWithin)

	var told couponTrace
	var asking sync.WaitGroup
	subject, scoped := []string{shortCouponSubject, longCouponSubject}[n%2], semel.WithScope(ctx, scope.Scope)
	soon, later := outbox.Expires(time.Now().Add(couponPause/2)), outbox.Expires(time.Now().Add(time.Hour))
	asking.Go(func() { _, told.lasting = ask[int](scoped, s.rig, subject, lastingCoupon, task{N: n}, later) })
	asking.Go(func() { _, told.fleeting = ask[int](scoped, s.rig, subject, fleetingCoupon, task{N: n}, soon) })
	pace.Sleep(ctx, couponPause)
	told.pausedAt = time.Now()
	err := change((*admin.Admin).Resume)
	asking.Wait()
	s.told.write(n, told)
	return errors.Join(err, ctx.Err())
}

type couponRow struct {
	N     int
	Key   string
	RanAt time.Time
}

func (s *couponSender) judge(ctx context.Context, plays int, _ providerLog, v *verdict) error {
	rows, err := rowsByNumber(ctx, s.rig, `SELECT n, key, ran_at FROM coupons ORDER BY key`, func(r couponRow) int { return r.N })
	if err != nil {
		return err
	}
	for n := range plays {
		v.judgeCoupons(n, rows[n], s.told.pages[n])
	}
	v.saw("Scopes that were paused, with a task that expired meanwhile", len(rows))
	return nil
}

func (v *verdict) judgeCoupons(n int, rows []couponRow, told couponTrace) {
	switch {
	case len(rows) > 0 && rows[0].Key == fleetingCoupon:
		v.violated(controls, "coupon", n, "it ran after its expiry")
	case !v.committedOnce("coupon", n, len(rows)):
	case rows[0].RanAt.Before(told.pausedAt):
		v.violated(controls, "coupon", n, "it ran %s before its pause ended", told.pausedAt.Sub(rows[0].RanAt))
	case told.lasting != nil || !errors.Is(told.fleeting, semel.ErrExpired):
		v.violated(g5, "coupon", n, "the sender of the one that ran was told %v, and that of the expired one %v", told.lasting, told.fleeting)
	}
}
