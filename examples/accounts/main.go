// Command accounts is a worker that keeps order. The postings of one account are
// written, and announced, one at a time and in the order in which they were sent,
// however many copies run. A posting that fails holds up only its own account, and
// tenants (the header Semel-Scope) take turns.
//
//	go run ./cmd/semel dev
//	go run ./examples/accounts
//	go run ./cmd/semel submit tasks.accounts.post --key a1-7 --wait '{"account":"a1","n":7,"cents":100}'
package main

import (
	"context"
	"encoding/json"
	"errors"
	"flag"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/consumer"
	"github.com/semel/semel/examples/internal/app"
	"github.com/semel/semel/outbox"
)

// The table has no unique constraint, so that a duplicate would show.
const tables = `CREATE TABLE IF NOT EXISTS postings (
	position bigserial, account text NOT NULL, n bigint NOT NULL, cents bigint NOT NULL)`

// Posting is the task.
type Posting struct {
	Account string `json:"account"`
	N       int64  `json:"n"`
	Cents   int64  `json:"cents"`
}

// Posted is the event, and the task's result.
type Posted struct {
	Account string `json:"account"`
	N       int64  `json:"n"`
}

// accountOf gives a message its ordering key. It reads nothing else, so that a
// posting with a mistake in another member still keeps its place.
func accountOf(m consumer.Message) (string, error) {
	var posting struct {
		Account string `json:"account"`
	}
	if err := json.Unmarshal(m.Payload, &posting); err != nil {
		return "", err
	}
	if posting.Account == "" {
		return "", errors.New("the posting names no account")
	}
	return posting.Account, nil
}

func post(ctx context.Context, tx pgx.Tx, task *consumer.Task[Posting]) (Posted, error) {
	p := task.Data
	_, err := tx.Exec(ctx, `INSERT INTO postings (account, n, cents) VALUES ($1, $2, $3)`, p.Account, p.N, p.Cents)
	if err != nil {
		return Posted{}, err
	}
	posted := Posted{Account: p.Account, N: p.N}
	task.Emit("posted", "events.accounts.posted", posted, outbox.OrderingKey(p.Account))
	return posted, nil
}

func main() {
	var options []consumer.Option
	flag.Func("mode", "a transaction for `each` posting (the default), or for a group of them", func(mode string) error {
		switch mode {
		case "each":
			options = nil
		case "group":
			options = []consumer.Option{consumer.GroupCommit(256)}
		default:
			return errors.New("use each or group")
		}
		return nil
	})
	lease := flag.Duration("lease", 30*time.Second, "how soon a dead copy's work is taken over")

	app.Main(func(ctx context.Context) error {
		servers, err := app.Connect(ctx, tables)
		if err != nil {
			return err
		}
		defer servers.Close()
		w, err := consumer.New(consumer.Config{
			Pool: servers.Pool, JetStream: servers.JetStream, Stream: "TASKS", Name: "accounts", Lease: *lease,
			OrderingKey: accountOf, Fair: true,
			// A failing posting holds up its account, so it is tried again soon.
			MaxAttempts: 50, MinBackoff: 20 * time.Millisecond, MaxBackoff: 400 * time.Millisecond,
		})
		if err != nil {
			return err
		}
		consumer.Handle(w, "tasks.accounts.post", post, options...)
		return w.Run(ctx)
	})
}
