package semeltest

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/recovery"
)

// Message is a message in a stream.
type Message struct {
	Subject string
	// Identity is what the headers say. Its Key is empty if they have none.
	Identity semel.Identity
	Header   nats.Header
	Payload  []byte

	at position
}

type position struct {
	stream   string
	sequence uint64
}

// Messages returns what the streams hold on a subject, which may have
// wildcards. Within a stream the oldest comes first. The duplicates that a
// [Drill] makes are left out.
func (e *Env) Messages(subject string) (messages []Message) {
	e.t.Helper()
	ctx, cancel := e.bounded()
	defer cancel()
	for _, name := range e.streams() {
		stream, err := e.JetStream.Stream(ctx, name)
		e.must("read stream "+name, err)
		for next := uint64(1); ; {
			raw, err := stream.GetMsg(ctx, next, jetstream.WithGetMsgSubject(subject))
			if errors.Is(err, jetstream.ErrMsgNotFound) {
				break
			}
			e.must("read stream "+name, err)
			m := Message{Subject: raw.Subject, Header: raw.Header, Payload: raw.Data, at: position{name, raw.Sequence}}
			m.Identity, _ = semel.FromHeader(raw.Header) // A missing key is for the test to judge.
			if next = raw.Sequence + 1; !e.copies[m.at] {
				messages = append(messages, m)
			}
		}
	}
	return messages
}

// Emitted returns the payloads of [Env.Messages], decoded from JSON.
func Emitted[Payload any](e *Env, subject string) []Payload {
	e.t.Helper()
	messages := e.Messages(subject)
	payloads := make([]Payload, len(messages))
	for i, m := range messages {
		e.must("decode a message on "+m.Subject, json.Unmarshal(m.Payload, &payloads[i]))
	}
	return payloads
}

func (e *Env) streams() []string {
	e.t.Helper()
	ctx, cancel := e.bounded()
	defer cancel()
	var names []string
	list := e.JetStream.StreamNames(ctx)
	for name := range list.Name() {
		if name != recovery.MirrorStream {
			names = append(names, name)
		}
	}
	e.must("list the streams", list.Err())
	slices.Sort(names)
	return names
}

// ParkedTask is a task that has not finished.
type ParkedTask struct {
	Consumer, Subject, Scope, Key string
	// State is "dead", "held", "conflict" or "waiting" after [Env.Run]. Reason is the
	// code that the CLI shows, such as "permanent" or "effect_unknown".
	State, Reason string
	Error         string
}

// String says what is wrong with the task.
func (p ParkedTask) String() string {
	return fmt.Sprintf("task %q of %s is %s (%s): %s", p.Key, p.Consumer, p.State, p.Reason, p.Error)
}

// Parked returns the tasks that have not finished, oldest first.
func (e *Env) Parked() []ParkedTask {
	e.t.Helper()
	return collect(e, pgx.RowToStructByPos[ParkedTask],
		`SELECT consumer, subject, scope, key, state, reason, error FROM semel.task_pending WHERE state <> 'queued' ORDER BY created_at`)
}

func collect[Row any](e *Env, scan pgx.RowToFunc[Row], sql string) []Row {
	e.t.Helper()
	ctx, cancel := e.bounded()
	defer cancel()
	rows, _ := e.Pool.Query(ctx, sql)
	all, err := pgx.CollectRows(rows, scan)
	e.must("read Semel's tables", err)
	return all
}
