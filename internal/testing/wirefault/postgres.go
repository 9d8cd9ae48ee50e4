package wirefault

import (
	"bytes"
	"encoding/binary"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
)

// maxTransaction is how much of a transaction is searched for a marker.
const maxTransaction = 64 << 20

// Postgres is a Proxy that reads the Postgres protocol. It declines TLS.
//
// It sees a COMMIT in a simple query and in any statement of the extended
// protocol, pipelined or not. It does not see the implicit commit of statements
// outside BEGIN. A Match's marker is looked for in the SQL and the parameters of
// the whole transaction, the SQL of statements prepared earlier included.
type Postgres struct {
	Proxy
	url string

	// held has the ids of backends whose COMMIT was held. A client that loses
	// its connection sends a cancel request, which would race with the release.
	held sync.Map

	statements, transactions atomic.Int64
}

// StartPostgres starts a proxy for the server of a postgres:// URL.
func StartPostgres(server string) (*Postgres, error) {
	p := &Postgres{}
	u, err := p.listenFor(server, func(l *link) {
		s := &session{proxy: p, link: l, statements: map[string]string{}, portals: map[string]string{}, committing: map[string]bool{}, pending: 1}
		l.run(s.fromClient, s.fromServer)
		s.settle()
	})
	if err != nil {
		return nil, err
	}
	query := u.Query()
	query.Set("sslmode", "disable")
	u.RawQuery = strings.ReplaceAll(query.Encode(), "+", "%20") // libpq takes a plus literally.
	p.url = u.String()
	return p, nil
}

// URL is the server's URL with the proxy in its place.
func (p *Postgres) URL() string { return p.url }

// CommitFault is a fault that strikes a COMMIT.
type CommitFault struct{ *Fault }

// Settled is how many of the struck commits the server has finished with, by an
// answer or by closing the connection.
func (f CommitFault) Settled() int { return int(f.settled.Load()) }

// Committed is how many of the struck commits the server has confirmed.
func (f CommitFault) Committed() int { return int(f.committed.Load()) }

// Release is Stop: it sends the held commits on.
func (f CommitFault) Release() { f.Stop() }

// DropCommitReply forwards a COMMIT, waits for the server's answer, and closes
// the client's connection in its place.
func (p *Postgres) DropCommitReply(match Match) CommitFault {
	return CommitFault{p.arm(dropCommitReply, match)}
}

// HoldCommit closes the client's connection when it sends a COMMIT, and keeps
// the COMMIT back, and the transaction open, until Release. Statements before it
// in a pipeline are forwarded. A simple query is held as a whole.
func (p *Postgres) HoldCommit(match Match) CommitFault {
	return CommitFault{p.arm(holdCommit, match)}
}

// session is the state of one Postgres connection.
type session struct {
	proxy               *Postgres
	link                *link
	statements, portals map[string]string // their SQL, by name
	committing          map[string]bool   // by SQL

	mu          sync.Mutex
	backend     uint32
	transaction []byte // what the client has sent in it
	pending     int    // ReadyForQuery messages that the server owes
	struck      *Fault // once set, the client hears nothing more
	complete    bool   // the struck COMMIT has been read up to its Sync
	committed   bool
	executed    bool // the server has answered a statement since it was last outside a transaction
}

// readMessage returns a whole message: type, length and body.
func readMessage(f flow) ([]byte, bool) {
	head, ok := f.readMore(nil, 5)
	if !ok {
		return nil, false
	}
	return f.readMore(head, int(binary.BigEndian.Uint32(head[1:]))-4)
}

// startup forwards the first message, which has no type byte.
func (s *session) startup(f flow) bool {
	const cancelRequest, sslRequest, gssRequest = 80877102, 80877103, 80877104
	for {
		message, ok := f.readMore(nil, 8)
		if ok {
			message, ok = f.readMore(message, int(binary.BigEndian.Uint32(message))-8)
		}
		if !ok {
			return false
		}
		switch code := binary.BigEndian.Uint32(message[4:]); {
		case code == sslRequest, code == gssRequest:
			if _, err := s.link.client.Write([]byte("N")); err != nil {
				return false
			}
			continue
		case code == cancelRequest && len(message) >= 12:
			if _, held := s.proxy.held.Load(binary.BigEndian.Uint32(message[8:])); held {
				return false
			}
		}
		f.send(message)
		return true
	}
}

func (s *session) fromClient(f flow) {
	if !s.startup(f) {
		return
	}
	for {
		message, ok := readMessage(f)
		if !ok {
			return
		}
		if fault := s.observe(message); fault != nil {
			s.finish(f, fault, message)
			return
		}
		f.send(message)
	}
}

// observe follows a client's message, and returns the fault that strikes it.
func (s *session) observe(message []byte) *Fault {
	first, rest, _ := bytes.Cut(message[5:], []byte{0})
	second, _, _ := bytes.Cut(rest, []byte{0})
	var executed string
	switch message[0] {
	case 'P': // Parse: name, SQL
		s.statements[string(first)] = string(second)
	case 'B': // Bind: portal, statement
		s.portals[string(first)] = s.statements[string(second)]
	case 'E': // Execute: portal
		executed = s.portals[string(first)]
	case 'Q': // Query: SQL
		executed = string(first)
	}

	s.mu.Lock()
	defer s.mu.Unlock()
	if wantsReady(message) {
		s.pending++
	}
	// SQL counts when it runs. A Parse may be meant for a later transaction.
	if message[0] != 'P' && len(s.transaction) < maxTransaction {
		s.transaction = append(append(s.transaction, message...), executed...)
	}
	if s.commits(executed) {
		s.struck = s.proxy.strike(s.transaction, dropCommitReply, holdCommit)
		s.transaction = nil
	}
	return s.struck
}

// commits reads each text once, since a session runs the same long statements again and again.
func (s *session) commits(sql string) bool {
	commits, known := s.committing[sql]
	if !known {
		verbs := statementVerbs(sql)
		commits = slices.Contains(verbs, "COMMIT") || slices.Contains(verbs, "END")
		s.committing[sql] = commits
	}
	return commits
}

// wantsReady reports whether the server answers with ReadyForQuery.
func wantsReady(message []byte) bool { return message[0] == 'Q' || message[0] == 'S' }

// finish delivers a struck COMMIT and whatever follows it up to the next Sync.
func (s *session) finish(f flow, fault *Fault, message []byte) {
	commit := message
	synced := wantsReady(message)
	for !wantsReady(message) {
		var ok bool
		if message, ok = readMessage(f); !ok {
			return
		}
		commit = append(commit, message...)
	}
	s.mu.Lock()
	if !synced {
		s.pending++
	}
	s.complete = true
	backend := s.backend
	s.mu.Unlock()

	if fault.kind == holdCommit {
		_ = f.out.Flush()
		s.proxy.held.Store(backend, true)
		fault.fire()
		_ = s.link.client.Close()
		select {
		case <-fault.stopped:
		case <-s.link.ctx.Done():
			return
		}
	}
	f.send(commit)
}

func (s *session) fromServer(f flow) {
	for {
		message, ok := readMessage(f)
		if !ok {
			return
		}
		forward, last := s.answer(message[0], message[5:])
		if last {
			return
		}
		if forward {
			f.send(message)
		}
	}
}

// answer follows a server's message.
func (s *session) answer(kind byte, body []byte) (forward, last bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.countTraffic(kind, body)
	switch {
	case kind == 'K' && len(body) >= 4: // BackendKeyData
		s.backend = binary.BigEndian.Uint32(body)
	case kind == 'C' && s.struck != nil && string(body) == "COMMIT\x00": // CommandComplete
		s.committed = true
	case kind == 'Z': // ReadyForQuery
		if s.pending--; s.pending > 0 {
			break
		}
		if string(body) == "I" {
			s.transaction = nil
		}
		if s.complete {
			s.count()
			return false, true
		}
	}
	return s.struck == nil, false
}

// settle counts a struck COMMIT whose connection ended without an answer.
func (s *session) settle() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.complete {
		s.count()
	}
}

// count runs before the client is cut off, so that it finds the counts final.
func (s *session) count() {
	s.complete = false
	if s.committed {
		s.struck.committed.Add(1)
	}
	s.struck.settled.Add(1)
	if s.struck.kind == dropCommitReply {
		s.struck.fire()
	}
}
