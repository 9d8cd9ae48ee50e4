package main

import (
	"context"
	"strconv"
	"time"

	waits "github.com/semel/semel/await"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/internal/testing/meddle"
	"github.com/semel/semel/tasks"
)

// A reminder sleeps, races a signal against a timer, announces the winner, and sleeps
// again. So the run that commits is never the one that saw the race end.
var reminders = &scenario{
	name: "reminders", perShare: 2,
	tables:    `CREATE TABLE reminders (n integer NOT NULL, winner bigint NOT NULL, took interval NOT NULL)`,
	newPlayer: func(r *rig) player { return reminderSender{r} },
}

const (
	reminderSubject, winnerSubject = "tasks.desk.remind", "events.winner"
	nap, reminderTimer             = 300 * time.Millisecond, time.Second

	// The options of the race, by their place.
	signalWon, timerWon = 0, 1
)

func remind(ctx context.Context, t *consumer.LongTask[task]) (struct{}, error) {
	var none struct{}
	began, err := effect.Memo(ctx, "began", func(context.Context) (time.Time, error) { return time.Now(), nil })
	if err != nil {
		return none, err
	}
	if err := waits.Sleep(ctx, "before", nap); err != nil {
		return none, err
	}
	winner, err := waits.First(ctx, "race", waits.OnSignal[meddle.Verdict](meddle.SignalName, nil), waits.After(reminderTimer))
	if err != nil {
		return none, err
	}
	if err := waits.Emit(ctx, "winner", winnerSubject, event{N: t.Data.N, Nonce: int64(winner)}); err != nil {
		return none, err
	}
	if err := waits.Sleep(ctx, "after", nap); err != nil {
		return none, err
	}
	return none, insert(ctx, t, `INSERT INTO reminders VALUES ($1, $2, $3)`, t.Data.N, winner, time.Since(began))
}

func reminderKey(n int) string { return "reminder-" + strconv.Itoa(n) }

func reminderMoment(n int) meddle.Moment {
	moments := []meddle.Moment{meddle.Never, meddle.BeforeTask, meddle.AtDeadline, meddle.InWait, meddle.AtStart}
	return moments[n%len(moments)]
}

type reminderSender struct{ *rig }

func (s reminderSender) play(ctx context.Context, n int) error {
	plan := meddle.Plan{Signal: reminderMoment(n), Cancel: meddle.Never}
	return plan.Play(ctx, s.pool, reminderKey(n), func(ctx context.Context) error {
		return s.send(ctx, letter{subject: reminderSubject, key: reminderKey(n), n: n})
	})
}

type reminderRow struct {
	N      int
	Winner int64
	Took   time.Duration
}

type reminderTrace struct {
	moment    meddle.Moment
	receipt   tasks.Status
	rows      []reminderRow
	announced []int64
}

func (s reminderSender) judge(ctx context.Context, plays int, _ providerLog, v *verdict) error {
	rows, err := rowsByNumber(ctx, s.rig, `SELECT n, winner, took FROM reminders`, func(r reminderRow) int { return r.N })
	if err != nil {
		return err
	}
	receipts, err := meddle.Receipts(ctx, s.pool)
	if err != nil {
		return err
	}
	announced, wins := map[int][]int64{}, map[int64]int{}
	err = s.read(ctx, eventsStream, winnerSubject, func(m message) {
		announced[m.N] = append(announced[m.N], m.Nonce)
		wins[m.Nonce]++
	})
	if err != nil {
		return err
	}
	for n := range plays {
		v.judgeReminder(n, reminderTrace{reminderMoment(n), receipts[reminderKey(n)].Signal, rows[n], announced[n]})
	}
	v.saw("Tasks that slept", len(rows))
	v.saw("Races that a signal won", wins[signalWon])
	v.saw("Races that a timer won", wins[timerWon])
	return nil
}

func (v *verdict) judgeReminder(n int, got reminderTrace) {
	if !v.committedOnce("reminder", n, len(got.rows)) {
		return
	}
	row, least := got.rows[0], 2*nap
	if row.Winner == timerWon {
		least += reminderTimer
	}
	// A signal that has lost the race is stored too, since a later wait could take it.
	signalMustWin := got.moment == meddle.BeforeTask || got.receipt == tasks.Delivered
	timerMustWin := got.moment == meddle.Never || got.receipt == tasks.Late
	switch {
	case len(got.announced) != 1:
		v.violated(g3, "reminder", n, "it announced its winner %d times", len(got.announced))
	case got.announced[0] != row.Winner:
		v.violated(g6, "reminder", n, "one run saw option %d win, and a later one option %d", got.announced[0], row.Winner)
	case signalMustWin && row.Winner != signalWon, timerMustWin && row.Winner != timerWon:
		v.violated(g6, "reminder", n, "option %d won, and a signal %s was told %q", row.Winner, got.moment, got.receipt)
	case row.Took < least:
		v.violated(g6, "reminder", n, "its waits of %s ended after %s", least, row.Took)
	}
}
