package task

import (
	"testing"
	"time"

	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

var (
	ownToken, otherToken = pg.ID{1}, pg.ID{2}
	watermark            = time.Date(2026, 1, 1, 0, 0, 0, 0, time.UTC)
)

// asker is how a task comes to its claim.
type asker struct {
	request, wantsLease, leased bool
	storedAt                    time.Time
}

func leaseOf(token pg.ID, left time.Duration) *Pending {
	return &Pending{State: schema.Running, Token: token, DueIn: left}
}

func TestClaimAnswers(t *testing.T) {
	var (
		message, long, holder = asker{}, asker{wantsLease: true}, asker{wantsLease: true, leased: true}
		request, longRequest  = asker{request: true}, asker{request: true, wantsLease: true}
		fresh, known          = Claim{Fresh: true}, Claim{}
		done, differs         = Claim{Ending: schema.Done}, Claim{Differs: true, Ending: schema.Done}
		lapsedRequest         = &Pending{State: schema.Running, Token: otherToken, Request: true}
	)
	for name, c := range map[string]struct {
		asker asker
		key   Claim
		row   *Pending
		want  string
	}{
		"new key":                          {message, fresh, nil, "fresh"},
		"above the watermark":              {asker{storedAt: watermark.Add(time.Microsecond)}, fresh, nil, "fresh"},
		"at the watermark":                 {asker{storedAt: watermark}, fresh, nil, "too old"},
		"known key below the watermark":    {asker{storedAt: watermark}, done, nil, "duplicate"},
		"done":                             {message, done, nil, "duplicate"},
		"given up":                         {message, Claim{Ending: schema.Abandoned}, nil, "duplicate"},
		"other content":                    {message, differs, nil, "conflict"},
		"other content in a request":       {request, differs, nil, "conflict"},
		"parked":                           {message, known, &Pending{State: schema.Dead}, "parked"},
		"due, and not yet taken":           {long, known, &Pending{State: schema.Retrying}, "parked"},
		"leased elsewhere":                 {long, known, leaseOf(otherToken, time.Second), "busy"},
		"lapsed lease":                     {long, known, leaseOf(otherToken, 0), "taken over"},
		"lapsed lease, short task":         {message, known, leaseOf(otherToken, 0), "busy"},
		"lapsed lease of a message":        {longRequest, known, leaseOf(otherToken, 0), "busy"},
		"lapsed lease of a request":        {longRequest, known, lapsedRequest, "taken over"},
		"own lease, commit unanswered":     {long, known, leaseOf(ownToken, time.Second), "own"},
		"own lease":                        {holder, known, leaseOf(ownToken, 0), "own"},
		"own lease, fingerprint changed":   {holder, Claim{Differs: true}, leaseOf(ownToken, 0), "own"},
		"lost lease":                       {holder, known, leaseOf(otherToken, 0), "busy"},
		"lost lease, finished elsewhere":   {holder, done, nil, "duplicate"},
		"lost lease, key forgotten":        {holder, fresh, nil, "busy"},
		"committed by its handler":         {message, known, nil, "stranded"},
		"committed by a request's handler": {request, known, nil, "stranded"},
	} {
		if got := askInbox(c.asker, &c.key, c.row); got != c.want {
			t.Errorf("%s: got %s, want %s", name, got, c.want)
		}
	}
}

func askInbox(a asker, key *Claim, row *Pending) string {
	t := &task{Arrival: &Arrival{Request: a.request, Message: schema.Message{StoredAt: a.storedAt}}}
	if a.wantsLease {
		t.token = ownToken
	}
	if a.leased {
		t.lease = new(lease)
	}
	return string(t.ask(key, row, watermark))
}
