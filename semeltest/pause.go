package semeltest

import (
	"context"

	"github.com/semel/semel/admin"
)

// isPaused counts the pause of the consumer that has the stream $1 and the durable $2.
const isPaused = `SELECT count(*) FROM semel.task_pauses JOIN semel.task_consumers c ON c.name = applies_to
	WHERE kind = 'consumer' AND stream = $1 AND durable = $2`

// Pause pauses work as [admin.Admin.Pause] does, and returns what resumes it. It needs no
// Actor, and takes any name. [Env.Run] does not wait for what is paused.
func (e *Env) Pause(what admin.PauseRequest) (resume func()) {
	e.t.Helper()
	what.Actor, what.Force = "semeltest", true
	change := func(do func(*admin.Admin, context.Context, admin.PauseRequest) (*admin.PauseResult, error)) {
		e.t.Helper()
		ctx, cancel := e.bounded()
		defer cancel()
		operator, err := admin.New(admin.Config{Pool: e.Pool})
		if err == nil {
			_, err = do(operator, ctx, what)
		}
		e.must("pause or resume", err)
	}
	change((*admin.Admin).Pause)
	return func() { change((*admin.Admin).Resume) }
}
