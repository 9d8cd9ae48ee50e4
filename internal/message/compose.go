// Package message checks outgoing messages and gives them their headers.
package message

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"
	"unicode"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/kit/text"
	"github.com/semel/semel/internal/message/subject"
	"github.com/semel/semel/internal/schema"
	"github.com/semel/semel/internal/telemetry"
)

// The limits on outgoing messages.
const (
	// DefaultMaxPayload is the server's default for headers and payload together.
	DefaultMaxPayload = 1 << 20

	maxHeaderBlock = 65535
	// relayHeaders is room for the frame of the header block, and the message id
	// that the relay adds, and what a stream adds when it copies the message.
	relayHeaders = 384
)

// HeaderReplyTo names the subject that a task's outcome is sent to.
const HeaderReplyTo = "Semel-Reply-To"

// HeaderOutcome has that outcome, in the reply.
const HeaderOutcome = "Semel-Outcome"

// HeaderAwaited marks a child whose parent waits for its ending.
const HeaderAwaited = "Semel-Awaited"

// Draft is an outgoing message as the user gave it.
type Draft struct {
	Subject     string
	Payload     []byte
	Header      map[string][]string
	Delay       time.Duration
	OrderingKey string
}

// Compose checks a draft, and adds the identity and the trace of ctx. What it
// accepts, a server whose max_payload is limit will take.
func Compose(ctx context.Context, sender string, id semel.Identity, d Draft, limit int) (*Outgoing, error) {
	if err := errors.Join(id.Validate(), subject.Check(d.Subject)); err != nil {
		return nil, err
	}
	if d.OrderingKey != "" {
		if err := text.CheckName("the ordering key", d.OrderingKey); err != nil {
			return nil, err
		}
	}
	header := make(map[string][]string, len(d.Header)+4)
	for name, values := range d.Header {
		if err := checkHeader(name, values); err != nil {
			return nil, err
		}
		header[name] = slices.Clone(values)
	}
	if _, _, err := Expiry(header); err != nil {
		return nil, err
	}
	id.SetHeader(header)
	telemetry.Inject(ctx, header)
	size := relayHeaders
	for name, values := range header {
		for _, value := range values {
			size += len(name) + len(value) + len(": \r\n")
		}
	}
	if size > maxHeaderBlock {
		return nil, fmt.Errorf("the headers are too large to publish: %d bytes, and the limit is %d", size, maxHeaderBlock)
	}
	if size += len(d.Payload); size > limit {
		return nil, fmt.Errorf("the message is too large to publish: %d bytes with its headers, and the limit is %d", size, limit)
	}
	// Baggage is not worth a message that cannot be sent.
	if room := min(limit-size, maxHeaderBlock-size+len(d.Payload)); len(telemetry.HeaderBaggage+": \r\n")+len(telemetry.Baggage(ctx)) <= room {
		telemetry.InjectBaggage(ctx, header)
	}
	return &Outgoing{
		ID: NewMessageID(), Consumer: sender, Identity: id, OrderingKey: d.OrderingKey, Delay: max(d.Delay, 0),
		Message: schema.Message{Subject: d.Subject, Header: header, Payload: bytes.Clone(d.Payload)},
	}, nil
}

// checkHeader refuses what the client would change without notice, and what the
// server or a client would take as a command.
func checkHeader(name string, values []string) error {
	if name == "" || strings.ContainsFunc(name, func(r rune) bool { return r <= ' ' || r > '~' || strings.ContainsRune(`"()/,:;<=>?@[\]{}`, r) }) {
		return fmt.Errorf("header name %q is not a token of printable ASCII", text.Clip(name, 40))
	}
	lower := strings.ToLower(name)
	if strings.HasPrefix(lower, "nats-") || lower == "status" || strings.EqualFold(name, semel.HeaderKey) ||
		strings.HasPrefix(lower, "semel-") && !strings.EqualFold(name, HeaderReplyTo) && !strings.EqualFold(name, semel.HeaderExpires) {
		return fmt.Errorf("header %s is reserved", name)
	}
	for _, value := range values {
		if strings.TrimSpace(value) != value || strings.ContainsFunc(value, unicode.IsControl) {
			return fmt.Errorf("header %s has a control character in its value, or white space around it", name)
		}
	}
	return nil
}
