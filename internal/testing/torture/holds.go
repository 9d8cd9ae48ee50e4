package main

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/admin"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/internal/kit/pace"
	"github.com/semel/semel/internal/schema"
	"github.com/semel/semel/internal/testing/programs"
)

// hold is a task that was seen waiting for a person.
type hold struct {
	Key, Subject string
	Reason       schema.Reason
	// InDoubt names the effects of its calls whose outcome was unknown at that moment.
	InDoubt []string
	Error   string
}

func heldIn(tables string) string {
	return `SELECT key, subject, reason, ARRAY(SELECT name FROM ` + tables + `.journal_effects e
		WHERE e.scope = p.scope AND e.key = p.key AND e.state IN ('calling', 'unknown')), error
		FROM ` + tables + `.task_pending p WHERE state = 'held'`
}

// attendToHolds is the operator. It notes every hold, and resolves the agents' blind calls.
func (r *rig) attendToHolds(ctx context.Context) {
	for pace.Sleep(ctx, lease/8) {
		held, _ := r.noteHolds(ctx) // A server may be down. The holds will still be there.
		for _, h := range held {
			if h.isBlind() {
				_ = r.resolve(ctx, h.Key) // Likewise.
			}
		}
	}
}

func (r *rig) noteHolds(ctx context.Context) ([]hold, error) {
	rows, _ := r.pool.Query(ctx, heldIn("semel")+" UNION ALL "+heldIn(ticketsSchema))
	held, err := pgx.CollectRows(rows, pgx.RowToStructByPos[hold])
	for _, h := range held {
		r.holdsSeen[fmt.Sprint(h.Key, h.Reason, h.InDoubt)] = h
	}
	return held, err
}

// resolve follows "Resolving an effect" in docs/operations.md.
func (r *rig) resolve(ctx context.Context, key string) error {
	operator, err := admin.New(admin.Config{Pool: r.pool})
	if err != nil {
		return err
	}
	unknown, err := operator.Effects(ctx, admin.Filter{Key: key, Name: programs.Blind, Reason: string(schema.ReasonEffectUnknown)}, admin.Page{})
	if err != nil || len(unknown.Items) == 0 {
		return err
	}
	call, asked := unknown.Items[0], time.Now()
	request := admin.Request{Action: admin.ResolveAbsent, Filter: admin.Filter{Refs: []string{call.Ref}}, Actor: "torture"}
	_, status, err := newProviderClient(r.provider.URL()).LookUp(ctx, string(blindActs), call.Reference)
	switch {
	case status == effect.Done:
		request.Action = admin.ResolveDone
		request.Output, err = json.Marshal(call.Label)
	case asked.Sub(call.UpdatedAt) < callTimeout+settle: // It may yet land.
		return err
	}
	if err == nil {
		_, err = operator.Do(ctx, request)
	}
	return err
}

func (h hold) isBlind() bool {
	return h.Reason == schema.ReasonEffectUnknown && slices.Contains(h.InDoubt, programs.Blind)
}

// judgeHolds fails each hold but those where nobody can know what happened, and the look-alikes that were sent to be held.
func (v *verdict) judgeHolds(holds map[string]hold) {
	var blind, tooOld int
	for _, id := range slices.Sorted(maps.Keys(holds)) {
		switch h := holds[id]; {
		case h.isBlind():
			blind++
		case h.Reason == schema.ReasonTooOld && strings.HasPrefix(h.Subject, "tickets."):
			tooOld++
		case h.Reason == schema.ReasonLookAlike && h.Subject == payoutSubject:
		default:
			v.add(needlessHold, fmt.Sprintf("%s of %s was held as %s, with %q in doubt: %s", h.Key, h.Subject, h.Reason, h.InDoubt, h.Error))
		}
	}
	v.excused("Agents held until an operator resolved a call that cannot be looked up", blind)
	v.excused("Messages held since they came again after their key was purged", tooOld)
}
