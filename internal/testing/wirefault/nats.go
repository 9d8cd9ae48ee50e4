package wirefault

import (
	"bytes"
	"encoding/json"
	"strconv"
	"strings"
	"sync"
)

// maxUnanswered bounds the requests that are remembered for one connection.
const maxUnanswered = 1 << 16

// NATS is a Proxy that reads the NATS protocol, without TLS, and drops single
// frames. A Match's marker is looked for in the subject, headers and payload.
type NATS struct {
	Proxy
	url string
}

// StartNATS starts a proxy for the server of a nats:// URL.
func StartNATS(server string) (*NATS, error) {
	p := &NATS{}
	u, err := p.listenFor(server, func(l *link) {
		c := &conversation{proxy: p, unanswered: map[string][]byte{}}
		l.run(func(f flow) { p.filter(f, c.fromClient) }, func(f flow) { p.filter(f, c.fromServer) })
	})
	if err != nil {
		return nil, err
	}
	p.url = u.String()
	return p, nil
}

// URL is the server's URL with the proxy in its place.
func (p *NATS) URL() string { return p.url }

// DropAllAcks drops all that a consumer says about a message: acks, naks, terms
// and heartbeats.
func (p *NATS) DropAllAcks(match Match) *Fault { return p.arm(dropAnyAck, match) }

// DropAcks drops a consumer's +ACK.
func (p *NATS) DropAcks(match Match) *Fault { return p.arm(dropAck, match) }

// DropHeartbeats drops a consumer's +WPI, which says that it is still at work.
func (p *NATS) DropHeartbeats(match Match) *Fault { return p.arm(dropHeartbeat, match) }

// DropPublishes drops messages before the server sees them. Subjects that start
// with $ are left alone.
func (p *NATS) DropPublishes(match Match) *Fault { return p.arm(dropPublish, match) }

// DropPubAcks drops the server's word that a stream has stored a message. The
// marker is looked for in that message.
func (p *NATS) DropPubAcks(match Match) *Fault { return p.arm(dropPubAck, match) }

// frame is one protocol operation. Only a message has more than raw.
type frame struct {
	raw            []byte
	subject, reply string
	payload        []byte
}

func (p *NATS) filter(f flow, strike func(frame) *Fault) {
	for {
		message, ok := readFrame(f)
		if !ok {
			return
		}
		if message.subject != "" {
			if fault := strike(message); fault != nil {
				fault.fire()
				continue
			}
		}
		f.send(message.raw)
	}
}

// readFrame reads a control line and, after these, the bytes that it announces:
//
//	PUB subject [reply] size
//	MSG subject sid [reply] size
//
// HPUB and HMSG have the size of the headers before the total size.
func readFrame(f flow) (frame, bool) {
	line, err := f.in.ReadSlice('\n')
	if err != nil {
		return frame{}, false
	}
	line = bytes.Clone(line)
	fields := strings.Fields(string(line))
	if len(fields) < 3 {
		return frame{raw: line}, true
	}
	verb, hasHeaders := strings.CutPrefix(strings.ToUpper(fields[0]), "H")
	if verb != "PUB" && verb != "MSG" {
		return frame{raw: line}, true
	}
	last := len(fields) - 1
	size, err := strconv.Atoi(fields[last])
	headers := 0
	if hasHeaders && err == nil {
		last--
		headers, err = strconv.Atoi(fields[last])
	}
	if err != nil || headers < 0 || headers > size {
		return frame{}, false
	}
	raw, ok := f.readMore(line, size+len("\r\n"))
	if !ok {
		return frame{}, false
	}
	message := frame{raw: raw, subject: fields[1], payload: raw[len(line)+headers : len(line)+size]}
	if verb == "PUB" && last == 3 {
		message.reply = fields[2]
	}
	return message, true
}

// conversation is the state of one NATS connection.
type conversation struct {
	proxy *NATS

	mu         sync.Mutex
	unanswered map[string][]byte // published frames, by reply subject
}

func (c *conversation) fromClient(message frame) *Fault {
	if strings.HasPrefix(message.subject, "$JS.ACK.") {
		kinds := []kind{dropAnyAck}
		switch {
		case len(message.payload) == 0, bytes.HasPrefix(message.payload, []byte("+ACK")):
			kinds = append(kinds, dropAck)
		case bytes.HasPrefix(message.payload, []byte("+WPI")):
			kinds = append(kinds, dropHeartbeat)
		}
		return c.proxy.strike(message.raw, kinds...)
	}
	if strings.HasPrefix(message.subject, "$") {
		return nil
	}
	fault := c.proxy.strike(message.raw, dropPublish)
	if fault == nil && message.reply != "" {
		c.mu.Lock()
		defer c.mu.Unlock()
		if len(c.unanswered) >= maxUnanswered {
			clear(c.unanswered)
		}
		c.unanswered[message.reply] = message.raw
	}
	return fault
}

func (c *conversation) fromServer(message frame) *Fault {
	c.mu.Lock()
	published, ok := c.unanswered[message.subject]
	delete(c.unanswered, message.subject)
	c.mu.Unlock()
	var ack struct {
		Stream string
		Seq    uint64
	}
	if !ok || json.Unmarshal(message.payload, &ack) != nil || ack.Stream == "" || ack.Seq == 0 {
		return nil
	}
	return c.proxy.strike(published, dropPubAck)
}
