package consumer

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/nats-io/nats.go/jetstream"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/trace"

	"github.com/semel/semel/effect"
	"github.com/semel/semel/internal/message/subject"
)

// Config configures a [Worker]. Pool, JetStream, Stream and Name are required.
type Config struct {
	// Pool is the database of your tables and Semel's. Handlers' transactions,
	// memos and effects share all its connections but one, which is left to leases
	// and the relay.
	Pool *pgxpool.Pool
	// JetStream should be on a connection with nats.MaxReconnects(-1). By default
	// a connection closes for good after two minutes, and Run then returns.
	JetStream jetstream.JetStream
	// Stream is the stream of tasks. It must exist.
	Stream string
	// Name is the consumer: all copies of one worker have the same. Keys are
	// remembered under it. A new name that would run again what another consumer
	// has taken from the stream refuses to start, until FormerName or Alongside says why.
	Name string
	// FormerName is the consumer's name before a rename. The first start under the new name
	// copies its keys and goes on where it stopped. It must have been stopped, with no
	// unfinished task, and cannot start again. See docs/deploying-changes.md.
	FormerName string
	// Alongside names the other consumers that are meant to get the same messages as this
	// one, as an audit does. This one then also runs the earlier messages that those have
	// taken. It is enough that one of two consumers names the other.
	Alongside []string

	// Durable is the JetStream consumer. The default is Name. It is created if
	// it does not exist. One that Semel did not create is never changed, and is
	// refused if a setting of it would break a guarantee.
	Durable string
	// Subjects is the filter of a durable that Semel creates. The default is the
	// handlers' subjects. A filter is only ever widened, and the messages that the stream
	// already has on the new subjects then run too.
	Subjects []string
	// Schema holds Semel's tables. The default is "semel".
	Schema string

	// Concurrency is the most handlers that run at once; a batch counts as one.
	// The default is 32. Long handlers hold no connection, so it may be far
	// above the pool's size. Short ones are fastest at about twice that size.
	Concurrency int
	// Lease is how soon a dead worker's tasks and messages are taken over: it is
	// the durable's ack wait, a long task's lease and the relay's claim. A live
	// worker renews all three. The default is 30 seconds. With OrderingKey, the ack
	// wait is 3 seconds at most.
	Lease time.Duration
	// IdleTimeout is how long a handler may leave its transaction idle before
	// Postgres ends it, which is what frees a frozen worker's keys. The default
	// is Lease.
	IdleTimeout time.Duration
	// DrainTimeout is how long running handlers get to finish once Run's context
	// ends. Then theirs end too, and their tasks run again elsewhere, with no
	// attempt spent. The default is 20 seconds.
	DrainTimeout time.Duration
	// Isolation is the level of handlers' transactions. The default is the
	// database's. Serialisation failures are rerun, and spend no attempt.
	Isolation pgx.TxIsoLevel

	// MaxAttempts is how often a task may fail before it is dead. The default
	// is 10.
	MaxAttempts int
	// AttemptsPerStep resets a long task's count of attempts whenever it records a new
	// memo or a successful call. An agent's loop then has MaxAttempts for each of its
	// turns, and not for all together. The backoff and Task.Attempt start again too.
	AttemptsPerStep bool
	// MinBackoff is the wait after the first failure, give or take a quarter. It
	// doubles with each. The default is one second.
	MinBackoff time.Duration
	// MaxBackoff caps that wait. The default is five minutes.
	MaxBackoff time.Duration
	// NoHandlerGrace is how long a task with no handler waits for a newer copy of
	// the worker before it is dead. The default is one hour.
	NoHandlerGrace time.Duration
	// Retention is how long a finished key and its result are kept after they
	// were last seen. The default is 7 days. A duplicate that is sent later than
	// that runs again.
	Retention time.Duration

	// Key, if set, gives each message its key in place of the headers. It must
	// give the same key each time. An error makes the task dead. See [PositionKey].
	Key func(m Message) (string, error)
	// AllowReply says whether a task's outcome may be sent to the subject in its
	// Semel-Reply-To header. By default only subjects under _INBOX may, and those
	// under the connection's own nats.CustomInboxPrefix, since otherwise any producer
	// could publish with the worker's permissions.
	AllowReply func(subject string) bool
	// OnBegin runs in each transaction before the handler or OnDead does, for
	// instance to set the tenant for row-level security: semel.FromContext(ctx)
	// has the scope. Its error counts as the handler's.
	OnBegin func(ctx context.Context, tx pgx.Tx) error
	// OnDead runs in the transaction that marks a task dead. If it fails, or takes
	// longer than Lease and 10 seconds, the task is held instead.
	OnDead func(ctx context.Context, tx pgx.Tx, task DeadTask) error
	// OnEnd runs in the transaction that ends a task, whatever the [EndedTask.Outcome], so
	// that your own tables can follow. For a dead task it runs after OnDead. An error from
	// it is treated as one from the handler, or for a dead task as one from OnDead. With
	// OnEnd set, an operator's discard takes effect only once a worker has run it.
	OnEnd func(ctx context.Context, tx pgx.Tx, task EndedTask) error
	// Effects lists the effects that the handlers use, so that the worker can
	// settle and undo them when a task is abandoned. An effect that has an Undo and is
	// not listed is not called, and its task is dead.
	Effects []effect.Declared

	// OrderingKey, if set, names what a task must keep its order with, such as an
	// account. Tasks with one ordering key and one scope run one at a time and commit
	// in the order of the stream, over all copies and all the consumer's subjects. One
	// that is retrying, waiting, held or dead holds up those behind it, and no others.
	//
	// An empty key means no order, and an error makes the task dead. It must give the
	// same key each time. A copy without it takes no tasks while one with it is alive.
	// Messages are copied to a queue in Postgres before they run; see docs/ordering.md.
	OrderingKey func(m Message) (string, error)
	// PassDead lets the later tasks of an ordering key go on when its first is dead. If
	// the dead one is redriven, it runs after those that are queued by then.
	PassDead bool
	// Fair has scopes take turns, so that one scope's backlog does not hold up another.
	// Messages are copied to a queue in Postgres, as for OrderingKey. OrderingKey, Priority
	// and [PerScope] imply it.
	Fair bool
	// Priority, if set, says how urgent a message is. Of the tasks that could start, those with
	// the highest number do, but one in ten is taken from the lower ones. A task keeps its
	// priority when it is retried or woken, and never overtakes one with its ordering key.
	// Messages are copied to a queue in Postgres, as for OrderingKey.
	Priority func(m Message) int
	// ReadAhead bounds the queue in Postgres. Once about this many of its tasks could
	// start, further messages are left in the stream, and only tasks in the queue take
	// turns. Tasks that wait behind another, or because of [PerScope], do not count. The
	// default is 100,000.
	ReadAhead int

	// DisableRelay leaves the outbox to an outbox.Relay elsewhere.
	DisableRelay bool
	// KeepSent is how long this consumer's sent messages are kept, by whichever relay
	// sent them. The default is the setting of an outbox.Relay on the schema, or 24 hours.
	KeepSent time.Duration

	// Logger defaults to [slog.Default]. Payloads are never logged.
	Logger *slog.Logger
	// TracerProvider defaults to OpenTelemetry's global one.
	TracerProvider trace.TracerProvider
	// MeterProvider defaults to OpenTelemetry's global one.
	MeterProvider metric.MeterProvider
}

// check covers the settings that no part of the worker checks for itself.
func (c *Config) check() error {
	switch {
	case c.ReadAhead < 0:
		return errors.New("semel: Config.ReadAhead is negative")
	case c.PassDead && c.OrderingKey == nil:
		return errors.New("semel: Config.PassDead needs Config.OrderingKey")
	case c.FormerName == c.Name:
		return errors.New("semel: Config.FormerName is the same as Config.Name")
	case c.DrainTimeout < 0:
		return errors.New("semel: Config.DrainTimeout is negative")
	}
	for _, pattern := range c.Subjects {
		if err := subject.CheckPattern(pattern); err != nil {
			return fmt.Errorf("semel: Config.Subjects: %w", err)
		}
	}
	return nil
}
