// Package schedule turns each tick of a schedule into one task.
//
// A schedule is a row. Any worker moves it on and adds its tick to the outbox in one
// transaction, under a key made from the schedule's name and the tick's own time. Start
// reading at Ticker.
package schedule

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/canon"
	"github.com/semel/semel/internal/kit/text"
	"github.com/semel/semel/internal/message/subject"
)

const (
	// maxName leaves room for the rest of a tick's key.
	maxName = 200
	// maxPayload bounds the memory of a round.
	maxPayload = 256 << 10
)

// The actions in the audit.
const (
	ActionSet    = "schedule-set"
	ActionDelete = "schedule-delete"
)

// ErrBad marks a schedule that was refused before anything was written.
var ErrBad = errors.New("bad schedule")

// Address tells one schedule from the others.
type Address struct{ Scope, Name string }

// Definition is a schedule as its owner gives it.
type Definition struct {
	Address
	Cron, Zone, Subject string
	Payload             []byte
	LatestOnly, Overlap bool
}

// Author is who changes a schedule and why, for the audit.
type Author struct{ Actor, Note string }

// Schedule is a definition, and how far it has got.
type Schedule struct {
	Definition
	// Next is the oldest tick that has not been sent. Last is zero before the first.
	Next, Last time.Time

	earlier []formerTiming
}

func (s *Schedule) timing() (timing, error) {
	t, err := parseTiming(s.Cron, s.Zone)
	for _, former := range slices.Backward(s.earlier) {
		first, failed := parseTiming(former.Cron, former.Zone)
		t, err = succession{first: first, until: former.Until, then: t}, cmp.Or(err, failed)
	}
	return t, err
}

// moveTo makes a tick the next, and forgets the timings that have none left.
func (s *Schedule) moveTo(next time.Time) {
	s.Next = next
	s.earlier = slices.DeleteFunc(s.earlier, func(f formerTiming) bool { return f.Until.Before(next) })
}

func (a Address) check() error {
	if strings.TrimSpace(a.Name) == "" || len(a.Name) > maxName || text.Safe(a.Name) != a.Name {
		return fmt.Errorf("its name must be 1 to %d bytes of UTF-8, not blank and with no control characters", maxName)
	}
	return semel.Identity{Key: a.Name, Scope: a.Scope}.Validate()
}

func (a Address) refuse(err error) error {
	return semel.Permanent(fmt.Errorf("%w %q: %w", ErrBad, text.Clip(a.Name, 40), err))
}

func (a Address) failed(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("schedule %q: %w", a.Name, err)
}

// check also puts d in the form in which it is stored.
func (d *Definition) check() error {
	d.Cron, d.Zone = strings.Join(strings.Fields(d.Cron), " "), cmp.Or(d.Zone, "UTC")
	d.Payload = canon.TrimBOM(d.Payload)
	t, err := parseTiming(d.Cron, d.Zone)
	if err = cmp.Or(d.Address.check(), err, subject.Check(d.Subject)); err != nil {
		return err
	}
	if t.after(time.Now()).IsZero() {
		return badCron(d.Cron, errNeverFires)
	}
	if len(d.Payload) > maxPayload {
		return fmt.Errorf("its payload is %d bytes, and the limit is %d", len(d.Payload), maxPayload)
	}
	if _, err := canon.JSON(d.Payload); err != nil {
		return fmt.Errorf("its payload is not JSON: %w", err)
	}
	return nil
}

func (d *Definition) ticksLike(other *Definition) bool {
	return d.Cron == other.Cron && d.Zone == other.Zone
}

func (d *Definition) hasPayloadOf(other *Definition) bool {
	ours, _ := canon.JSON(d.Payload) // Each was checked when it was given.
	theirs, _ := canon.JSON(other.Payload)
	return bytes.Equal(ours, theirs)
}

func (d *Definition) equals(other *Definition) bool {
	return d.String() == other.String() && d.hasPayloadOf(other)
}

// String is all but the address and the payload, which the audit must not keep.
func (d *Definition) String() string {
	s := fmt.Sprintf("%q in %s to %s", d.Cron, d.Zone, d.Subject)
	if d.LatestOnly {
		s += ", latest only"
	}
	if d.Overlap {
		s += ", with overlap"
	}
	return s
}
