package semeltest_test

import (
	"context"
	"testing"
	"time"

	"github.com/semel/semel/admin"
	"github.com/semel/semel/outbox"
	"github.com/semel/semel/semeltest"
)

func TestTheClockExpiresTasksThatWereSentBefore(t *testing.T) {
	t.Parallel()
	env := semeltest.New(t)
	approvals(env, func(context.Context) error { return nil })
	env.Submit("tasks.approve", "begun", 1, outbox.Expires(time.Now().Add(time.Hour)))
	env.Run()
	env.Submit("tasks.approve", "late", 1, outbox.Expires(time.Now().Add(time.Hour)))
	env.Advance(day)
	env.Submit("tasks.approve", "since", 1, outbox.Expires(time.Now().Add(time.Hour)))
	env.Signal("begun", "approval", "yes")
	env.Signal("since", "approval", "yes")
	env.Run()
	if err := endings(env, `begun done"yes", late expired, since done"yes"`); err != nil {
		t.Error(err)
	}
}

func TestRunDoesNotWaitForWhatIsPaused(t *testing.T) {
	t.Parallel()
	env := semeltest.New(t)
	approvals(env, func(context.Context) error { return nil })
	env.Submit("tasks.approve", "woken", 1)
	env.Run()
	env.Signal("woken", "approval", "yes")
	env.Submit("tasks.approve", "late", 1, outbox.Expires(time.Now().Add(time.Hour)))
	for _, what := range []admin.PauseRequest{{Consumer: "approvals"}, {Consumer: "approvals", Subject: "tasks.approve"}} {
		resume := env.Pause(what)
		env.Run()
		resume()
	}
	if err := endings(env, ""); err != nil {
		t.Error(err)
	}
	env.Advance(day)
	env.Run()
	if err := endings(env, `late expired, woken done"yes"`); err != nil {
		t.Error(err)
	}
}
