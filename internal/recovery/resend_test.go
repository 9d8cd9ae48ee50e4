package recovery_test

import (
	"context"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel"
	"github.com/semel/semel/admin"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/testing/relaytest"
)

func TestKeyThatIsSentAgainAfterARestoreIsChargedOnce(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		retention                jetstream.RetentionPolicy
		noRewind, late, isQueued bool
	}{
		"during the alarm":           {},
		"after an alarm that ended":  {noRewind: true, late: true},
		"to a consumer with a queue": {isQueued: true},
		"to a work queue":            {retention: jetstream.WorkQueuePolicy},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			check(t, r.JS.DeleteStream(t.Context(), "TASKS"))
			r.StreamWith(jetstream.StreamConfig{Name: "TASKS", Subjects: []string{"tasks.>"}, Retention: c.retention})
			work := calling(r.bank.withLookup())
			r.lose("tasks.long", 1, work)
			resend := func() {
				header := nats.Header{semel.HeaderKey: relaytest.Keys("lost", 1)}
				_, err := r.JS.PublishMsg(t.Context(), &nats.Msg{Subject: "tasks.long", Header: header, Data: []byte("100")})
				check(t, err)
			}
			r.start(work, func(cfg *consumer.Config) { cfg.Fair = c.isQueued })
			r.await(1, `SELECT count(*) FROM semel.recovery_losses`)
			if !c.late {
				resend()
				r.await(1, `SELECT count(*) FROM semel.task_keys k WHERE key LIKE 'lost%' AND NOT EXISTS (SELECT FROM semel.task_pending WHERE state = 'running')`)
				r.wantCharges(1)
			}
			_, err := r.admin.Recover(t.Context(), admin.RecoverRequest{Actor: "ada", NoRewind: c.noRewind})
			check(t, err)
			if c.late {
				resend()
			}
			r.awaitOrders(2)
			r.wantCharges(1)
		})
	}
}

// laterCreated reports what NATS 2.10 to 2.12 do after a restart, an update and a restart.
type laterCreated struct {
	jetstream.JetStream
	at time.Time
}

func (js laterCreated) Stream(ctx context.Context, name string) (jetstream.Stream, error) {
	stream, err := js.JetStream.Stream(ctx, name)
	if err == nil && name == "TASKS" {
		stream.CachedInfo().Created = js.at
	}
	return stream, err
}

func TestLossIsNoticedThoughTheStreamReportsAnotherCreation(t *testing.T) {
	r := newRig(t)
	r.lose("tasks.short", 3, nil)
	var err error
	r.admin, err = admin.New(admin.Config{Pool: r.Pool, JetStream: laterCreated{r.JS, time.Now().Add(time.Hour)}})
	check(t, err)
	r.wantAlarm(true)
	if got := r.recover(); got.From != 2 || got.Shortfall != "" {
		t.Errorf("recovered %+v, want a rewind to 2", got)
	}
	r.start(nil)
	r.awaitOrders(4)
}
