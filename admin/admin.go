// Package admin is for whoever is on call: it shows what happened to a key and
// what is stuck, and settles it. The semel command and the web console are
// built on it.
//
// Every action is audited, and is safe while workers run. Strings come back as
// users wrote them: escape them before they reach a page or a terminal.
package admin

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"time"
	"unicode/utf8"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
	"github.com/semel/semel/tasks"
)

// ErrInvalid marks a filter, page or request that makes no sense. Nothing was
// read or changed.
var ErrInvalid = errors.New("invalid request")

// Config says where Semel's tables and streams are.
type Config struct {
	// Pool is required.
	Pool *pgxpool.Pool
	// JetStream is optional. Without it there is no backlog in [Admin.Status],
	// no check of the broker in [Admin.Doctor], and no [Republish].
	JetStream jetstream.JetStream
	// Schema holds Semel's tables. Default: "semel".
	Schema string
}

// Admin reads and settles one schema. It is safe for concurrent use. If a
// context has no deadline, a read or a batch of an action gets one of a minute.
type Admin struct {
	db       *pg.DB
	tasks    *tasks.Client
	js       jetstream.JetStream
	patience time.Duration
}

// New checks the config. It does not touch the servers.
func New(config Config) (*Admin, error) {
	if config.Pool == nil {
		return nil, errors.New("semel: admin.Config.Pool is required")
	}
	db, err := pg.New(config.Pool, config.Schema)
	if err != nil {
		return nil, err
	}
	client, err := tasks.New(tasks.Config{Pool: config.Pool, Schema: config.Schema})
	if err != nil {
		return nil, err
	}
	return &Admin{db: db, tasks: client, js: config.JetStream, patience: defaultPatience}, nil
}

// failed says what err interrupted. It explains a missing table or column, since the
// usual cause is a wrong schema or database, or one that is not yet migrated.
func (a *Admin) failed(ctx context.Context, doing string, err error) error {
	if err == nil {
		return nil
	}
	if errors.Is(err, context.DeadlineExceeded) {
		err = fmt.Errorf("a server did not answer in time: %w", err)
	}
	if code := pg.Code(err); code == "42P01" || code == "42703" {
		if unusable := schema.Check(ctx, a.db); unusable != nil {
			err = unusable
		}
	}
	return fmt.Errorf("semel: %s: %w", doing, err)
}

// Data is a payload, result, input or output, as it is stored.
type Data []byte

// MarshalJSON writes a string if d is UTF-8, and otherwise {"base64": "…"}.
func (d Data) MarshalJSON() ([]byte, error) {
	if utf8.Valid(d) {
		return json.Marshal(string(d))
	}
	return json.Marshal(binaryData{d})
}

// UnmarshalJSON reads what MarshalJSON wrote.
func (d *Data) UnmarshalJSON(b []byte) error {
	var s string
	if json.Unmarshal(b, &s) == nil {
		*d = Data(s)
		return nil
	}
	var binary binaryData
	err := json.Unmarshal(b, &binary)
	*d = binary.Base64
	return err
}

type binaryData struct {
	Base64 []byte `json:"base64"`
}
