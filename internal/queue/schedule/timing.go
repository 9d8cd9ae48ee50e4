package schedule

import (
	"errors"
	"fmt"
	"sort"
	"strings"
	"time"
	_ "time/tzdata" // Any worker may have to advance any schedule, and an image may have no zones.

	cron "github.com/netresearch/go-cron"

	"github.com/semel/semel/internal/kit/text"
)

// timing says when a schedule ticks. Ticks are whole seconds.
type timing interface {
	// after returns the first tick that is later than t, or zero if there is none.
	after(t time.Time) time.Time
}

// The longest wait is 40 years, for a 29 February on a given weekday.
var parser = cron.MustNewParser(cron.SecondOptional | cron.Minute | cron.Hour | cron.Dom | cron.Month | cron.Dow |
	cron.Descriptor | cron.Extended | cron.DowOrDom).WithMaxSearchYears(41)

var errNeverFires = errors.New("it never fires")

func parseTiming(expression, zoneName string) (timing, error) {
	zone, err := loadZone(zoneName)
	if err != nil {
		return nil, err
	}
	t, err := parseCron(expression, zone)
	if err != nil {
		return nil, badCron(expression, err)
	}
	return t, nil
}

func badCron(expression string, err error) error {
	return fmt.Errorf("the cron expression %q: %w", text.Clip(expression, 80), err)
}

func loadZone(name string) (*time.Location, error) {
	// Names in lower case, such as localtime, are files that only some machines have.
	if name == "Local" || name == "" || name[0] < 'A' || name[0] > 'Z' {
		return nil, fmt.Errorf("the zone %q is not one that all machines agree on; give a name such as Europe/Paris", text.Clip(name, 80))
	}
	zone, err := time.LoadLocation(name)
	if err != nil {
		return nil, fmt.Errorf("the zone %q is unknown; give a name such as Europe/Paris", text.Clip(name, 80))
	}
	return zone, nil
}

func parseCron(expression string, zone *time.Location) (timing, error) {
	if strings.Contains(expression, "TZ=") {
		return nil, errors.New("the zone is a setting of its own, and no part of the expression")
	}
	if length, isInterval := strings.CutPrefix(expression, "@every "); isInterval {
		return parseInterval(length)
	}
	parsed, err := parser.Parse(expression)
	if err != nil {
		return nil, err
	}
	spec, isSpec := parsed.(*cron.SpecSchedule)
	// The parser takes a lone comma for an empty list, which it would search for second by second.
	if !isSpec || spec.Second == 0 || spec.Minute == 0 || spec.Hour == 0 {
		return nil, errNeverFires
	}
	spec.Location = time.UTC
	return calendar{spec, zone}, nil
}

// interval ticks at its multiples since 1970, in seconds. So its ticks, and their keys, do not
// depend on when it was set.
type interval int64

// parseInterval refuses what the parser would round.
func parseInterval(length string) (timing, error) {
	d, err := time.ParseDuration(length)
	if err != nil {
		return nil, err
	}
	if d < time.Second || d%time.Second != 0 {
		return nil, errors.New("an interval must be a whole number of seconds, and at least one")
	}
	return interval(d / time.Second), nil
}

func (n interval) after(t time.Time) time.Time {
	return time.Unix((t.Unix()/int64(n)+1)*int64(n), 0).UTC()
}

// calendar is a cron expression in a zone. The library is asked only about readings of the
// zone's clock, written as times in UTC, so it never meets a clock change.
type calendar struct {
	spec *cron.SpecSchedule
	zone *time.Location
}

func (c calendar) hasFixedHour() bool {
	const everyHour = 1<<24 - 1
	return c.spec.Hour&everyHour != everyHour
}

func (c calendar) after(t time.Time) time.Time {
	t = t.Truncate(time.Second)
	if c.hasFixedHour() {
		return c.firstToReach(c.spec.Next(c.highestReading(t)), t)
	}
	for {
		s := c.stretchAt(t.Add(time.Second))
		reading := c.spec.Next(t.Add(s.offset).UTC())
		if reading.IsZero() {
			return reading
		}
		if tick := reading.Add(-s.offset); s.lastsPast(tick) {
			return tick
		}
		t = s.end.Add(-time.Second)
	}
}

// highestReading is the most that the clock has shown until t. After it was put back, that is
// not what it shows.
func (c calendar) highestReading(t time.Time) time.Time {
	s := c.stretchAt(t)
	reading := t.Add(s.offset).UTC()
	if s.start.IsZero() {
		return reading
	}
	last := s.start.Add(-time.Second)
	if before := last.Add(c.stretchAt(last).offset).UTC(); before.After(reading) {
		return before
	}
	return reading
}

// firstToReach is the first moment after t at which the clock shows a reading, or jumps over it.
func (c calendar) firstToReach(reading, t time.Time) time.Time {
	for !reading.IsZero() {
		s := c.stretchAt(t)
		tick := reading.Add(-s.offset)
		switch {
		case tick.Before(t):
			return t.UTC()
		case s.lastsPast(tick):
			return tick
		}
		t = s.end
	}
	return time.Time{}
}

// stretch is a time in which a zone's clock is not changed. A zero start or end is none.
type stretch struct {
	start, end time.Time
	offset     time.Duration
}

func (s stretch) lastsPast(t time.Time) bool { return s.end.IsZero() || s.end.After(t) }

func (c calendar) stretchAt(t time.Time) stretch {
	local := t.In(c.zone)
	_, offset := local.Zone()
	s := stretch{offset: time.Duration(offset) * time.Second}
	s.start, s.end = local.ZoneBounds()
	if !s.lastsPast(t) { // Where a rule follows a zone's table, Go ends each year after 365 days.
		s.end = s.end.Add(24 * time.Hour)
	}
	return s
}

// formerTiming is one that was replaced while ticks of it were owed.
type formerTiming struct {
	Cron  string    `json:"cron"`
	Zone  string    `json:"zone"`
	Until time.Time `json:"until"`
}

// succession is one timing until a time, and another after it.
type succession struct {
	first, then timing
	until       time.Time
}

func (s succession) after(t time.Time) time.Time {
	if t.After(s.until) {
		return s.then.after(t)
	}
	if tick := s.first.after(t); !tick.IsZero() && !tick.After(s.until) {
		return tick
	}
	return s.then.after(s.until)
}

// latest returns the last tick up to now, given one that is due.
func latest(t timing, due, now time.Time) time.Time {
	from := func(seconds int) time.Time { return due.Add(time.Duration(seconds) * time.Second) }
	return from(sort.Search(int(now.Sub(due)/time.Second), func(seconds int) bool {
		tick := t.after(from(seconds))
		return tick.IsZero() || tick.After(now)
	}))
}
