package wirefault

// Traffic counts the answers of Postgres. The server's own statistics lag: an idle
// session reports them up to ten seconds late.
type Traffic struct{ Statements, Transactions int64 }

// TakeTraffic returns the counts since the last call.
func (p *Postgres) TakeTraffic() Traffic {
	return Traffic{p.statements.Swap(0), p.transactions.Swap(0)}
}

// countTraffic follows a server's message.
func (s *session) countTraffic(kind byte, body []byte) {
	switch kind {
	case 'C', 'I', 'E': // A statement completed, was empty or failed.
		s.proxy.statements.Add(1)
		s.executed = true
	case 'Z': // ReadyForQuery
		if string(body) == "I" && s.executed {
			s.proxy.transactions.Add(1)
			s.executed = false
		}
	}
}
