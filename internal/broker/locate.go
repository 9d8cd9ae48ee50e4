package broker

import (
	"context"
	"encoding/json"
	"errors"
	"maps"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel/internal/message/subject"
)

// Answer is a stream's reply to a publish. A refusal names its stream too.
type Answer struct {
	jetstream.PubAck
	Error *jetstream.APIError `json:"error"`
}

// ErrNotAStream means that something answered a publish, and it was no stream.
var ErrNotAStream = errors.New("the answer did not come from a stream")

// Publish sends one message and returns the answer, which is empty for a message
// that an atomic batch has staged.
func Publish(ctx context.Context, conn *nats.Conn, msg *nats.Msg) (answer Answer, err error) {
	reply, err := conn.RequestMsgWithContext(ctx, msg)
	if err != nil || len(reply.Data) == 0 {
		return answer, err
	}
	if json.Unmarshal(reply.Data, &answer) != nil {
		return answer, ErrNotAStream
	}
	return answer, nil
}

// HeaderProbe marks a publish that only asks a question, and that no stream stores.
const HeaderProbe = "Semel-Probe"

// Locate returns the stream that really takes a message, after the server's subject
// mappings and imports. It publishes the message under a condition that no stream
// meets, so nothing is stored, but a plain subscriber sees it.
func Locate(ctx context.Context, conn *nats.Conn, msg nats.Msg) (string, error) {
	header := nats.Header{jetstream.ExpectedStreamHeader: {"no.stream"}, HeaderProbe: {"1"}} // No stream's name has a dot.
	maps.Copy(header, msg.Header)
	delete(header, jetstream.MsgIDHeader)
	answer, err := Publish(ctx, conn, &nats.Msg{Subject: msg.Subject, Header: header, Data: msg.Data})
	if err == nil && answer.Stream == "" {
		err = ErrNotAStream
	}
	return answer.Stream, err
}

// Listeners lists the filters of a stream's consumers.
func Listeners(ctx context.Context, stream jetstream.Stream) ([]string, error) {
	var filters []string
	consumers := stream.ListConsumers(ctx)
	for info := range consumers.Info() {
		filters = append(filters, Filter(&info.Config)...)
	}
	return filters, errors.Join(consumers.Err(), ctx.Err())
}

// Heard reports whether one of a stream's listeners takes what is published on a
// subject. Where the server rewrites the subject, any listener may be the one.
func Heard(config *jetstream.StreamConfig, filters []string, published string) bool {
	mapped := !subject.AnyCovers(config.Subjects, published)
	transform := config.SubjectTransform
	transformed := transform != nil && (transform.Source == "" || subject.Covers(transform.Source, published))
	if mapped || transformed {
		return len(filters) > 0
	}
	return subject.AnyCovers(filters, published)
}
