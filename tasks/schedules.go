package tasks

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/canon"
	"github.com/semel/semel/internal/kit/text"
	"github.com/semel/semel/internal/queue/schedule"
)

// ErrBadSchedule means that a schedule was refused. Nothing was changed, and the transaction
// is still usable.
var ErrBadSchedule = schedule.ErrBad

// Schedule starts a task at each of its times, which are its ticks.
type Schedule struct {
	// Name tells it from the other schedules of its scope, and goes into its tasks' keys.
	Name string
	// Cron is an expression such as "0 9 * * MON-FRI", or an interval such as "@every 10m".
	Cron string
	// Zone is the time zone of Cron, such as "America/New_York". The default is UTC.
	Zone string
	// Subject and Payload are those of each task. The payload is encoded as JSON, unless it
	// is a []byte of JSON, and may be up to 256 KiB.
	Subject string
	Payload any
	// LatestOnly skips a tick if a later one is due too. By default every tick that was
	// missed runs, oldest first.
	LatestOnly bool
	// Overlap sends each tick when it is due. By default it waits until the task of the one
	// before is finished or dead.
	Overlap bool
}

// Ticks is how far a schedule has got.
type Ticks struct {
	// Next is the oldest tick that has not been sent, which is in the past while the schedule
	// is behind. Last is the one before, or zero.
	Next, Last time.Time
}

// SetSchedule adds a schedule to the scope of ctx, or changes the one of that name. Setting
// it as it is changes nothing, so a program may do that at every start. Ticks that are due
// already are still sent after a change, with the new subject and payload. With a nil tx,
// SetSchedule commits by itself.
func (c *Client) SetSchedule(ctx context.Context, tx pgx.Tx, s Schedule) (Ticks, error) {
	payload, err := canon.Codec{}.Marshal(s.Payload)
	if err != nil {
		return Ticks{}, semel.Permanent(fmt.Errorf("semel: %w %q: encode its payload: %w", ErrBadSchedule, text.Clip(s.Name, 40), err))
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	set, _, err := schedule.Set(ctx, c.db, tx, schedule.Definition{
		Address: scheduleAddress(ctx, s.Name), Cron: s.Cron, Zone: s.Zone, Subject: s.Subject, Payload: payload,
		LatestOnly: s.LatestOnly, Overlap: s.Overlap,
	}, thisProgram())
	if err != nil {
		return Ticks{}, fmt.Errorf("semel: %w", err)
	}
	return Ticks{Next: set.Next.UTC(), Last: set.Last.UTC()}, nil
}

// DeleteSchedule removes a schedule from the scope of ctx, and reports whether it was there.
// Ticks that it has sent still run, and those that it has not are skipped. With a nil tx,
// DeleteSchedule commits by itself.
func (c *Client) DeleteSchedule(ctx context.Context, tx pgx.Tx, name string) (found bool, err error) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	found, err = schedule.Delete(ctx, c.db, tx, scheduleAddress(ctx, name), thisProgram())
	if err != nil {
		return false, fmt.Errorf("semel: %w", err)
	}
	return found, nil
}

func scheduleAddress(ctx context.Context, name string) schedule.Address {
	return schedule.Address{Scope: semel.FromContext(ctx).Scope, Name: name}
}

func thisProgram() schedule.Author {
	program, _ := os.Executable() // The audit does without what is not known.
	host, _ := os.Hostname()
	return schedule.Author{Actor: "program " + filepath.Base(program) + "@" + host}
}
