package relay

import (
	"context"
	"encoding/json"
	"fmt"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

const (
	// bulkScan is the number of messages from which a consumer is worth making.
	// It reads some fifty times faster than the leader answers single requests.
	bulkScan  = 200
	scanFetch = 5000
	apiWait   = 5 * time.Second
)

// Stored is a message as its stream's leader has it.
type Stored struct {
	Sequence uint64
	Time     time.Time
	// ID is its Nats-Msg-Id, if it has one.
	ID string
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
	ctx, cancel := context.WithTimeout(ctx, apiWait)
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
			Header   []byte    `json:"hdrs"`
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
	stored := &Stored{Sequence: response.Message.Sequence, Time: response.Message.Time}
	if len(response.Message.Header) > 0 {
		header, _ := nats.DecodeHeadersMsg(response.Message.Header) // Ours always decode.
		stored.ID = header.Get(jetstream.MsgIDHeader)
	}
	return stored, nil
}

// scan shows visit each message from a sequence to the last one in info, until
// it returns false. No subject is left out, since a stream may rewrite them.
func scan(ctx context.Context, js jetstream.JetStream, info *jetstream.StreamInfo, from uint64, visit func(id string, sequence uint64) bool) error {
	last := info.State.LastSeq
	// On other streams a consumer is refused, or changes what is kept.
	if info.Config.Retention == jetstream.LimitsPolicy && last >= from+bulkScan {
		from = scanByConsumer(ctx, js, info.Config.Name, from, last, visit)
	}
	for from <= last {
		next, err := Next(ctx, js, info.Config.Name, from, ">")
		if err != nil || next == nil || !visit(next.ID, next.Sequence) {
			return err
		}
		from = next.Sequence + 1
	}
	return nil
}

// scanByConsumer reads as far as it can without a gap, and returns the sequence
// from which the leader must go on. It may be served by a replica that lags.
func scanByConsumer(ctx context.Context, js jetstream.JetStream, stream string, from, last uint64, visit func(string, uint64) bool) uint64 {
	consumer, err := js.CreateConsumer(ctx, stream, jetstream.ConsumerConfig{
		Description: "Semel looks for messages in doubt", DeliverPolicy: jetstream.DeliverByStartSequencePolicy, OptStartSeq: from,
		AckPolicy: jetstream.AckNonePolicy, HeadersOnly: true, MemoryStorage: true, Replicas: 1, InactiveThreshold: time.Minute,
	})
	if err != nil {
		return from
	}
	defer func() { _ = js.DeleteConsumer(ctx, stream, consumer.CachedInfo().Name) }() // It expires otherwise.
	for delivered, pending := uint64(0), consumer.CachedInfo().NumPending; pending > 0 && from <= last && ctx.Err() == nil; {
		before := delivered
		// FetchNoWait gives a busy server one second, and the rest would be read singly.
		batch, err := consumer.Fetch(int(min(pending, scanFetch)), jetstream.FetchMaxWait(apiWait))
		if err != nil {
			break
		}
		for msg := range batch.Messages() {
			meta, err := msg.Metadata()
			if delivered++; err != nil || meta.Sequence.Consumer != delivered {
				return from
			}
			if from, pending = meta.Sequence.Stream+1, meta.NumPending; !visit(msg.Headers().Get(jetstream.MsgIDHeader), meta.Sequence.Stream) {
				return last + 1
			}
		}
		if delivered == before {
			break
		}
	}
	return from
}
