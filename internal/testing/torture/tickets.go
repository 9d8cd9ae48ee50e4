package main

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
	waits "github.com/semel/semel/await"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/kit/pace"
	"github.com/semel/semel/tasks"
)

// A ticket's key is purged a second after it was last seen, while its duplicates still
// come. One that is sent later than that may run again, and no other may.
var tickets = &scenario{
	name: "tickets", perShare: 3,
	tables:    `CREATE TABLE tickets (n integer NOT NULL, stored_at timestamptz NOT NULL, ran_at timestamptz NOT NULL DEFAULT now())`,
	newPlayer: func(r *rig) player { return ticketBuyer{r} },
}

const (
	// Tickets have a stream to themselves, since what is older than a consumer's
	// watermark cannot be republished to its stream.
	ticketsStream = "TICKETS"
	// And a schema, or each of their many purges would read other consumers' old records.
	ticketsSchema = "semel_tickets"

	ticketSubject, sleeperSubject, jamming = "tickets.issue", "tickets.sleep", "tickets.jam"
	ticketRetention                        = time.Second

	fares service = "fares"
)

// repeat is when a ticket's duplicate is sent.
type repeat int

const (
	repeatAtOnce repeat = iota
	repeatAtExpiry
	repeatAfterPurge
	// repeatInSleep is for a ticket that pays, and then sleeps for longer than the retention.
	repeatInSleep
	// repeatInJam is sent at once, behind a backlog that outlasts the retention.
	repeatInJam
)

func repeatOf(n int) repeat {
	if n%16 == 4 { // A jam holds up all other tickets.
		return repeatInJam
	}
	return repeat(n % 4)
}

func ticketsConsumer(provider providerClient) consumerSpec {
	const issue = `INSERT INTO tickets (n, stored_at) VALUES ($1, $2)`
	fare := provider.payment("fare", fares, refunds)
	fare.Undo, fare.UndoLookup = nil, nil // No ticket is abandoned.
	return consumerSpec{
		name: "tickets", stream: ticketsStream,
		configure: func(cfg *consumer.Config) {
			cfg.Schema, cfg.Retention, cfg.Concurrency = ticketsSchema, ticketRetention, 1
		},
		register: func(w *consumer.Worker) {
			consumer.Handle(w, ticketSubject, func(ctx context.Context, tx pgx.Tx, t *consumer.Task[task]) (int, error) {
				_, err := tx.Exec(ctx, issue, t.Data.N, t.StoredAt)
				return t.Data.N, err
			})
			consumer.HandleLong(w, sleeperSubject, func(ctx context.Context, t *consumer.LongTask[task]) (int, error) {
				if _, err := fare.Do(ctx, "fare", request{N: t.Data.N}); err != nil {
					return 0, err
				}
				if err := waits.Sleep(ctx, "journey", 2*ticketRetention); err != nil {
					return 0, err
				}
				return t.Data.N, insert(ctx, t, issue, t.Data.N, t.StoredAt)
			})
			consumer.HandleLong(w, jamming, func(ctx context.Context, t *consumer.LongTask[task]) (int, error) {
				pace.Sleep(ctx, ticketRetention*3/4)
				return t.Data.N, nil
			})
		},
	}
}

type ticketBuyer struct{ *rig }

func (b ticketBuyer) play(ctx context.Context, n int) error {
	ticket := letter{subject: ticketSubject, key: "ticket-" + strconv.Itoa(n), n: n}
	var ahead []letter
	var err error
	if repeatOf(n) == repeatInSleep {
		ticket.subject = sleeperSubject
		err = b.send(ctx, ticket)
	} else {
		_, err = ask[int](ctx, b.rig, ticket.subject, ticket.key, task{N: n})
	}
	// A ticket is held if the broker delivers it again after its key was purged.
	if err != nil && !errors.Is(err, semel.ErrParked) {
		return err
	}
	switch repeatOf(n) {
	case repeatAtExpiry, repeatInSleep:
		pace.Sleep(ctx, ticketRetention*time.Duration(80+n%61)/100)
	case repeatAfterPurge:
		if err := b.awaitPurge(ctx, ticket.key); err != nil {
			return err
		}
	case repeatInJam:
		for i := range 2 * (workerCount + 1) {
			ahead = append(ahead, letter{subject: jamming, key: fmt.Sprintf("jam-%d-%d", n, i)})
		}
	}
	return b.send(ctx, append(ahead, ticket)...)
}

func (b ticketBuyer) awaitPurge(ctx context.Context, key string) error {
	pace.Sleep(ctx, ticketRetention)
	return insist(ctx, func(ctx context.Context) error {
		state, err := b.stateOf(ctx, ticketsSchema, key)
		if err == nil && state.Phase == tasks.Done {
			return errors.New("its key has not been purged")
		}
		return err
	})
}

// ticketRow says when a run's message was stored, and when its transaction began.
type ticketRow struct {
	N               int
	StoredAt, RanAt time.Time
}

func (b ticketBuyer) judge(ctx context.Context, plays int, log providerLog, v *verdict) error {
	rows, err := rowsByNumber(ctx, b.rig, `SELECT n, stored_at, ran_at FROM tickets ORDER BY ran_at`, func(r ticketRow) int { return r.N })
	if err != nil {
		return err
	}
	var absorbed, rerun int
	for n := range plays {
		v.judgeTicket(n, rows[n], len(log[fares][n]))
		if len(rows[n]) > 1 {
			rerun++
		} else {
			absorbed++
		}
	}
	v.saw("Duplicates that a retention of 1 s absorbed", absorbed)
	v.saw("Duplicates that were sent after it, and found their key purged", rerun)
	v.saw("Tasks that waited for longer than it", len(log[fares]))
	return nil
}

func (v *verdict) judgeTicket(n int, rows []ticketRow, faresPaid int) {
	switch {
	case len(rows) == 0:
		v.violated(g2, "ticket", n, "it has no row")
	case faresPaid > len(rows):
		v.violated(g4, "ticket", n, "it has %d fares for %d rows", faresPaid, len(rows))
	}
	for i := 1; i < len(rows); i++ {
		if gap := rows[i].StoredAt.Sub(rows[i-1].RanAt); gap < ticketRetention {
			v.violated(g1, "ticket", n, "a duplicate ran that was stored %s after the last run, within the retention", gap)
		}
	}
}
