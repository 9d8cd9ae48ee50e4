// Package recovery notices when Postgres has gone back in time, after a restore or
// a failover that lost commits, and rewinds a consumer to before the loss.
//
// A worker commits a rising beat in Postgres, and only then copies it to a mirror
// on NATS. So a mirror that is ahead of Postgres proves that commits are gone.
package recovery

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel/internal/kit/digest"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// MirrorStream holds one message for each consumer. It is not a key-value bucket,
// whose reads may be answered by a replica that lags.
const MirrorStream = "SEMEL_BEATS"

const (
	mirrorPrefix = "_SEMEL.beats."
	mirrorBytes  = 4 << 20
	// brokerWait bounds one step with the broker. A request that is not permitted takes all of it.
	brokerWait = 2 * time.Second
)

// ErrMirror marks a failure on the broker's side.
var ErrMirror = errors.New("the mirror of the beat cannot be used")

// Site is one consumer on both servers.
type Site struct {
	DB        *pg.DB
	JetStream jetstream.JetStream
	schema.Consumer
}

// mirror is the beat as NATS has it. It is zero if there is none.
type mirror struct {
	Beat          int64     `json:"beat"`
	StreamCreated time.Time `json:"stream_created"`
	StreamLast    uint64    `json:"stream_last"`

	storedAt  time.Time
	sequence  uint64
	hasStream bool
}

func (s Site) subject() string {
	return mirrorPrefix + digest.Hex("semel/beat/v1", s.DB.Schema(), s.Name, s.Stream, s.Durable)
}

func (s Site) readMirror(ctx context.Context) (m mirror, err error) {
	ctx, cancel := context.WithTimeout(ctx, brokerWait)
	defer cancel()
	stream, err := s.JetStream.Stream(ctx, MirrorStream)
	var msg *jetstream.RawStreamMsg
	if err == nil {
		m.hasStream = true
		msg, err = stream.GetLastMsgForSubject(ctx, s.subject())
	}
	if errors.Is(err, jetstream.ErrStreamNotFound) || errors.Is(err, jetstream.ErrMsgNotFound) {
		return m, nil
	}
	if err == nil {
		m.sequence, m.storedAt = msg.Sequence, msg.Time
		err = json.Unmarshal(msg.Data, &m)
	}
	if err != nil {
		return m, fmt.Errorf("%w: read it from stream %s: %w", ErrMirror, MirrorStream, err)
	}
	return m, nil
}

// writeMirror replaces the mirror that was read. If another copy of the worker has
// done so first, it returns errOvertaken, so that the mirror never goes down.
func (s Site) writeMirror(ctx context.Context, m mirror, replicas int) error {
	ctx, cancel := context.WithTimeout(ctx, brokerWait)
	defer cancel()
	if !m.hasStream {
		_, err := s.JetStream.CreateStream(ctx, jetstream.StreamConfig{
			Name: MirrorStream, Description: "Lets Semel notice when Postgres has lost commits",
			Subjects: []string{mirrorPrefix + "*"}, MaxMsgsPerSubject: 1, MaxBytes: mirrorBytes, Replicas: replicas,
		})
		if err != nil && !errors.Is(err, jetstream.ErrStreamNameAlreadyInUse) {
			return fmt.Errorf("%w: create stream %s: %w", ErrMirror, MirrorStream, err)
		}
	}
	data, err := json.Marshal(m)
	if err == nil {
		_, err = s.JetStream.Publish(ctx, s.subject(), data, jetstream.WithExpectLastSequencePerSubject(m.sequence))
	}
	const writeInFlight = 10164
	refusal, refused := errors.AsType[*jetstream.APIError](err)
	switch {
	case err == nil:
		return nil
	case refused && (refusal.ErrorCode == jetstream.JSErrCodeStreamWrongLastSequence || refusal.ErrorCode == writeInFlight):
		return errOvertaken
	}
	return fmt.Errorf("%w: write it to stream %s: %w", ErrMirror, MirrorStream, err)
}

var errOvertaken = errors.New("another copy has written the mirror")

// isDenied reports whether the server has said that this user may not use the mirror.
func isDenied(err error) bool {
	return errors.Is(err, nats.ErrPermissionViolation) && strings.Contains(err.Error(), MirrorStream)
}
