package broker

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"

	"github.com/nats-io/nats.go/jetstream"
)

// Consumers lists those of a stream's consumers that answered, and names the others. The client's
// own list leaves a silent one out, or shows it with counts of zero, as if it had read everything.
func Consumers(ctx context.Context, js jetstream.JetStream, stream string) (answered []*jetstream.ConsumerInfo, silent []string, err error) {
	for offset := 0; ; {
		// A cluster waits some seconds for a silent consumer, and drops the question if its own leader is down.
		asking, cancel := context.WithTimeout(ctx, 2*APIWait)
		reply, err := js.Conn().RequestWithContext(asking, APIPrefix(js)+"CONSUMER.LIST."+stream, fmt.Appendf(nil, `{"offset":%d}`, offset))
		cancel()
		if err != nil {
			return nil, nil, err
		}
		var page struct {
			Error        *jetstream.APIError
			Consumers    []*jetstream.ConsumerInfo
			Missing      []string
			Total, Limit int
		}
		if err := json.Unmarshal(reply.Data, &page); err != nil {
			return nil, nil, err
		}
		if page.Error != nil {
			return nil, nil, page.Error
		}
		silent = append(silent, page.Missing...)
		for _, c := range page.Consumers {
			if c.Name != "" && !slices.Contains(page.Missing, c.Name) { // The entry for one that is down has no name.
				answered = append(answered, c)
			}
		}
		if offset += max(page.Limit, 1); offset >= page.Total {
			return answered, silent, nil
		}
	}
}
