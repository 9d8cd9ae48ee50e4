package broker

import (
	"context"
	"encoding/json"
	"fmt"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/schema"
)

// APIWait bounds one request to JetStream.
const APIWait = 5 * time.Second

// Stored is a message as its stream's leader has it.
type Stored struct {
	Sequence uint64
	Time     time.Time
	// ID is its Nats-Msg-Id, if it has one.
	ID string
	// Message is all of it, as a task.
	Message schema.Message
}

// HasKey reports whether the message is for this scope and key.
func (s *Stored) HasKey(scope, key string) bool {
	id, err := semel.FromHeader(s.Message.Header)
	return err == nil && id.Scope == scope && id.Key == key
}

// IsSent reports whether it is the message of an outbox that is recorded as stored at a sequence. One
// that was first sent in commits which Postgres has lost has another id there.
func (s *Stored) IsSent(id string, sequence uint64, scope, key string) bool {
	return s != nil && (s.ID == id || s.Sequence == sequence && s.HasKey(scope, key))
}

// Next returns the first message at or after a sequence whose subject matches
// filter, or nil. It asks the leader: the client's own GetMsg may be answered
// by a replica that lags, whose "not found" proves nothing.
func Next(ctx context.Context, js jetstream.JetStream, stream string, sequence uint64, filter string) (*Stored, error) {
	request, err := json.Marshal(struct {
		Sequence uint64 `json:"seq"`
		Filter   string `json:"next_by_subj"`
	}{sequence, filter})
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, APIWait)
	defer cancel()
	reply, err := js.Conn().RequestWithContext(ctx, APIPrefix(js)+"STREAM.MSG.GET."+stream, request)
	if err != nil {
		return nil, err
	}
	var response struct {
		Error   *jetstream.APIError `json:"error"`
		Message struct {
			Sequence uint64    `json:"seq"`
			Time     time.Time `json:"time"`
			Subject  string    `json:"subject"`
			Header   []byte    `json:"hdrs"`
			Data     []byte    `json:"data"`
		} `json:"message"`
	}
	switch err := json.Unmarshal(reply.Data, &response); {
	case err != nil:
		return nil, err
	case response.Error != nil && response.Error.ErrorCode == jetstream.JSErrCodeMessageNotFound:
		return nil, nil
	case response.Error != nil:
		return nil, response.Error
	case response.Message.Sequence < sequence:
		return nil, fmt.Errorf("asked for sequence %d or later and got %d", sequence, response.Message.Sequence)
	}
	m := response.Message
	var header nats.Header
	if len(m.Header) > 0 {
		header, _ = nats.DecodeHeadersMsg(m.Header) // Ours always decode, and any other then has no key.
	}
	return &Stored{Sequence: m.Sequence, Time: m.Time, ID: header.Get(jetstream.MsgIDHeader), Message: schema.Message{
		Subject: m.Subject, Header: header, Payload: m.Data, Stream: stream, Sequence: m.Sequence, StoredAt: m.Time.Truncate(time.Microsecond),
	}}, nil
}
