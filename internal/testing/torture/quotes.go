package main

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"strconv"
	"strings"

	"github.com/semel/semel"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/effect"
)

// A quote's caller waits for the result, asks again, and then reuses the key for other
// content. The handler passes a value through a memo that plain JSON would change.
var quotes = &scenario{
	name: "quotes", perShare: 3,
	tables:    `CREATE TABLE quotes (n integer NOT NULL, nonce bigint NOT NULL, serial text NOT NULL)`,
	newPlayer: func(r *rig) player { return &quoteCaller{rig: r} },
}

const quoteSubject = "tasks.desk.quote"

// serialOf has more digits than a float64 can hold.
func serialOf(n int) int64 { return 1<<60 + 2*int64(n) + 1 }

// isLossy is true of the quotes whose memo has a field that cannot be stored.
func isLossy(n int) bool { return n%3 == 1 }

type offer struct {
	Terms    map[string]any
	discount int
}

func giveQuote(ctx context.Context, t *consumer.LongTask[task]) (int64, error) {
	n, nonce := t.Data.N, rand.Int64()
	got, err := effect.Memo(ctx, "offer", func(context.Context) (offer, error) {
		o := offer{Terms: map[string]any{"serial": serialOf(n)}}
		if isLossy(n) {
			o.discount = 10
		}
		return o, nil
	})
	if err != nil {
		return 0, err
	}
	return nonce, insert(ctx, t, `INSERT INTO quotes VALUES ($1, $2, $3)`, n, nonce, fmt.Sprint(got.Terms["serial"]))
}

// answer is what a caller was told.
type answer struct {
	value int64
	err   error
}

func (a answer) is(value int64) bool { return a.err == nil && a.value == value }

func (a answer) String() string {
	if a.err != nil {
		return strconv.Quote(a.err.Error())
	}
	return strconv.FormatInt(a.value, 10)
}

// exchange is the answers to a first request, to the same again, and to another under its key.
type exchange struct{ first, again, reused answer }

type quoteCaller struct {
	*rig
	told notebook[exchange]
}

func (c *quoteCaller) play(ctx context.Context, n int) error {
	key := "quote-" + strconv.Itoa(n)
	var told exchange
	defer func() { c.told.write(n, told) }()
	told.first.value, told.first.err = ask[int64](ctx, c.rig, quoteSubject, key, task{N: n})
	if errors.Is(told.first.err, semel.ErrParked) {
		// Only the first reply has the cause, and that may have been lost.
		return insist(ctx, func(ctx context.Context) error {
			state, err := c.stateOf(ctx, "", key)
			told.again.err = errors.New(state.Error)
			return err
		})
	}
	told.again.value, told.again.err = ask[int64](ctx, c.rig, quoteSubject, key, task{N: n})
	told.reused.value, told.reused.err = ask[int64](ctx, c.rig, quoteSubject, key, task{N: n, Twist: stumbles})
	return ctx.Err()
}

type quoteRow struct {
	N      int
	Nonce  int64
	Serial string
}

func (c *quoteCaller) judge(ctx context.Context, plays int, _ providerLog, v *verdict) error {
	rows, err := rowsByNumber(ctx, c.rig, `SELECT n, nonce, serial FROM quotes`, func(r quoteRow) int { return r.N })
	if err != nil {
		return err
	}
	for n := range plays {
		v.judgeQuote(n, rows[n], c.told.pages[n])
	}
	v.saw("Callers that asked again, and then reused their key", len(rows))
	v.saw("Memos with an integer beyond 2^53 in an `any`", len(rows))
	v.saw("Memos that were refused for a field that would be lost", plays-len(rows))
	return nil
}

func (v *verdict) judgeQuote(n int, rows []quoteRow, told exchange) {
	switch {
	case isLossy(n):
		if len(rows) > 0 || !strings.Contains(told.again.String(), "discount") {
			v.violated(g8, "quote", n, "its memo lost a field, and it has %d rows and the answers %v and %v", len(rows), told.first, told.again)
		}
	case !v.committedOnce("quote", n, len(rows)):
	case rows[0].Serial != strconv.FormatInt(serialOf(n), 10):
		v.violated(g8, "quote", n, "its memo was given %d, and gave back %s", serialOf(n), rows[0].Serial)
	default:
		v.judgeExchange("quote", n, rows[0].Nonce, told)
	}
}

// judgeExchange requires that a caller got the result that has committed, and only for its own request.
func (v *verdict) judgeExchange(thing string, n int, result int64, told exchange) {
	switch {
	case !told.first.is(result) || !told.again.is(result):
		v.violated(g5, thing, n, "its result is %d, and its caller was told %v and %v", result, told.first, told.again)
	case !errors.Is(told.reused.err, semel.ErrConflict):
		v.violated(g5, thing, n, "other content under its key was answered with %v", told.reused)
	}
}
