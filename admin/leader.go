package admin

import (
	"context"
	"encoding/json"
	"fmt"
	"strings"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

// messageID returns the Nats-Msg-Id at a sequence, or "" if there is none. It
// asks the leader: the client's own GetMsg may be served by a lagging replica.
func (a *Admin) messageID(ctx context.Context, stream string, sequence uint64) (string, error) {
	prefix := jetstream.DefaultAPIPrefix
	if options := a.js.Options(); options.APIPrefix != "" {
		prefix = strings.TrimSuffix(options.APIPrefix, ".") + "."
	} else if options.Domain != "" {
		prefix = "$JS." + options.Domain + ".API."
	}
	ctx, cancel := context.WithTimeout(ctx, a.js.Options().DefaultTimeout)
	defer cancel()
	reply, err := a.js.Conn().RequestWithContext(ctx, prefix+"STREAM.MSG.GET."+stream, fmt.Appendf(nil, `{"seq":%d}`, sequence))
	if err != nil {
		return "", err
	}
	var answer struct {
		Error   *jetstream.APIError
		Message struct{ Hdrs []byte }
	}
	switch err := json.Unmarshal(reply.Data, &answer); {
	case err != nil:
		return "", err
	case answer.Error != nil && answer.Error.ErrorCode != jetstream.JSErrCodeMessageNotFound:
		return "", answer.Error
	case len(answer.Message.Hdrs) == 0:
		return "", nil
	}
	header, _ := nats.DecodeHeadersMsg(answer.Message.Hdrs) // What cannot be read is not ours.
	return header.Get(jetstream.MsgIDHeader), nil
}
