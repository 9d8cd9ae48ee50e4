package main

import (
	"context"
	"errors"
	"strconv"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
	waits "github.com/semel/semel/await"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/effect"
)

// A fallback pays through a spare provider when the usual one is busy, notes that in mid-task, and
// sleeps. The usual one has recovered by then, so a rerun that tried it again would pay twice.
var fallbacks = &scenario{
	name: "fallbacks", perShare: 2,
	tables:    `CREATE TABLE fallback_notes (n integer NOT NULL, provider text NOT NULL)`,
	newPlayer: func(r *rig) player { return fallbackSender{r} },
}

const (
	fallbackSubject = "tasks.claims.fallback"

	usualProvider service = "usual"
	spareProvider service = "spare"
	busyVisits    service = "visits/busy"
)

var errBusy = semel.Definite(errors.New("the usual provider is busy"))

func (c providerClient) fallBack(ctx context.Context, t *consumer.LongTask[task]) (service, error) {
	usual, spare := c.payment("usual", usualProvider, ""), c.payment("spare", spareProvider, "")
	usual.Undo, usual.UndoLookup, spare.Undo, spare.UndoLookup = nil, nil, nil, nil
	usual.PauseAfter, usual.Call = 1<<20, func(ctx context.Context, reference string, in request) (int64, error) {
		if visits, err := c.visit(ctx, busyVisits, in.N); err != nil || visits == 1 {
			return 0, errBusy
		}
		return c.post(usualProvider)(ctx, reference, in)
	}

	through := usualProvider
	_, err := usual.Do(ctx, "pay", request{N: t.Data.N})
	if errors.Is(err, errBusy) && !effect.MustReturn(err) {
		through = spareProvider
		_, err = spare.Do(ctx, "pay", request{N: t.Data.N})
	}
	if err != nil {
		return "", err
	}
	_, err = effect.Transact(ctx, "note", func(ctx context.Context, tx pgx.Tx) (struct{}, error) {
		_, err := tx.Exec(ctx, `INSERT INTO fallback_notes VALUES ($1, $2)`, t.Data.N, string(through))
		return struct{}{}, err
	})
	if err != nil {
		return "", err
	}
	return through, waits.Sleep(ctx, "settle", nap)
}

type fallbackSender struct{ *rig }

func (s fallbackSender) play(ctx context.Context, n int) error {
	return s.send(ctx, letter{subject: fallbackSubject, key: "fallback-" + strconv.Itoa(n), n: n})
}

type fallbackNote struct {
	N        int
	Provider service
}

// fallbackTrace has the number of payments at each provider.
type fallbackTrace struct {
	notes []fallbackNote
	paid  map[service]int
}

func (s fallbackSender) judge(ctx context.Context, plays int, log providerLog, v *verdict) error {
	notes, err := rowsByNumber(ctx, s.rig, `SELECT n, provider FROM fallback_notes`, func(r fallbackNote) int { return r.N })
	if err != nil {
		return err
	}
	for n := range plays {
		v.judgeFallback(n, fallbackTrace{notes[n], map[service]int{usualProvider: len(log[usualProvider][n]), spareProvider: len(log[spareProvider][n])}})
	}
	v.saw("Tasks that paid through a spare provider, and then slept", log.total(spareProvider))
	return nil
}

func (v *verdict) judgeFallback(n int, got fallbackTrace) {
	switch {
	case got.paid[usualProvider] > 0 && got.paid[spareProvider] > 0:
		v.violated(g9, "fallback", n, "it paid through both providers")
	case !v.committedOnce("fallback", n, len(got.notes)):
	case got.paid[got.notes[0].Provider] != 1:
		v.violated(g4, "fallback", n, "it noted the %s provider, and its payments are %v", got.notes[0].Provider, got.paid)
	}
}
