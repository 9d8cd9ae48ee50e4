package journal

import (
	"context"
	"time"

	"github.com/semel/semel/internal/kit/pace"
)

// Admission is a call of a program with no tasks, which has rules of its own for
// which record a request belongs to, and whether it may be sent.
type Admission struct {
	// Timeout bounds the call, from before its intent. The record counts as running
	// only for Lease at a time, so that the death of its process is soon noticed.
	Timeout, Lease time.Duration
	// Admit sets the intent's Record and commits it, with [QueueIntents], in the
	// transaction in which it decides. It leaves the Record nil to make no call. A
	// record that is unknown is sent again, and only a success settles it.
	Admit func(*Intent) error
	// Call is as in [Spec].
	Call func(ctx context.Context, r *Effect) ([]byte, error)
}

// Send takes a call through its intent, the call itself and its outcome, none of
// which ends with ctx. It returns the call's outcome, which is empty if none was admitted.
func (l *Ledger) Send(ctx context.Context, a Admission) (EffectState, error) {
	ctx = context.WithoutCancel(ctx)
	c := &call{Request: Request{Spec: Spec{Call: a.Call}}, run: l.NewRun(Caller{})}
	intent := &Intent{Token: c.run.newToken(), Timeout: a.Lease}
	err := a.Admit(intent)
	c.last = intent.Record
	if err != nil && intent.Record != nil {
		c.withdraw(ctx, intent, err)
	}
	if err != nil || intent.State != EffectCalling {
		return "", err
	}

	renewing, stop := context.WithCancel(ctx)
	defer stop()
	go pace.Every(renewing, a.Lease/4, func() {
		bounded, cancel := context.WithTimeout(ctx, max(a.Lease, time.Second))
		defer cancel()
		_, _ = postpone(bounded, l.DB, 0, intent, intent.Token, a.Lease) // If it lapses, the call is unknown until it ends.
	})
	calling, cancel := context.WithDeadline(ctx, intent.Deadline.Add(a.Timeout-a.Lease))
	defer cancel()
	s := sending{record: intent.Record, resend: c.inDoubt()}
	output, _, err := c.attempt(calling, s)
	change := s.outcome(output, err)
	l.Telemetry.CountEffect(ctx, s.record.Name, string(change.To))
	_, err = c.record(ctx, change)
	return change.To, err
}
