package broker

import (
	"context"
	"fmt"
	"maps"
	"math"
	"strconv"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

// These ask with a publish that every stream refuses. Its condition must be one that a
// cluster checks before it replicates the message. Nats-Expected-Last-Msg-Id is not: in
// NATS 2.15 a mismatch of that stops every replica of the stream.

// Accepted returns the stream that takes a subject, and the last sequence that its leader
// has given out. Messages up to it may still wait for a quorum, and show in no other answer.
func Accepted(ctx context.Context, conn *nats.Conn, subject string) (stream string, last uint64, err error) {
	header := nats.Header{jetstream.ExpectedLastSeqHeader: {strconv.FormatInt(math.MaxInt64, 10)}, HeaderProbe: {"1"}}
	answer, err := Publish(ctx, conn, &nats.Msg{Subject: subject, Header: header})
	switch {
	case err != nil:
		return "", 0, err
	case answer.Error == nil:
		return "", 0, ErrNotAStream
	}
	if _, err := fmt.Sscanf(answer.Error.Description, "wrong last sequence: %d", &last); err != nil {
		return "", 0, answer.Error
	}
	return answer.Stream, last, nil
}

// Recall asks a stream about a message's id. The answer is a duplicate's if the stream
// remembers it. Alone and in a cluster, the server looks at the id before a rollup, which
// it refuses for its value.
func Recall(ctx context.Context, conn *nats.Conn, msg nats.Msg) (Answer, error) {
	header := nats.Header{jetstream.MsgRollup: {"none"}, HeaderProbe: {"1"}}
	maps.Copy(header, msg.Header)
	return Publish(ctx, conn, &nats.Msg{Subject: msg.Subject, Header: header, Data: msg.Data})
}
