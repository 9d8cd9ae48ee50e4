package schedule

import (
	"archive/zip"
	"fmt"
	"go/build"
	"io/fs"
	"math/rand/v2"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/semel/semel/internal/testing/testenv"
)

func at(t *testing.T, stamp string) time.Time {
	parsed, err := time.Parse(time.RFC3339, stamp)
	testenv.Must(t, err)
	return parsed
}

func ticksBetween(t timing, from, to time.Time) (ticks []time.Time) {
	for tick := t.after(from); !tick.IsZero() && !tick.After(to); tick = t.after(tick) {
		ticks = append(ticks, tick)
	}
	return ticks
}

func TestTicksAtClockChanges(t *testing.T) {
	t.Parallel()
	const newYork, lordHowe, santiago = "America/New_York", "Australia/Lord_Howe", "America/Santiago"
	for _, c := range []struct{ name, zone, cron, from, want string }{
		{"a skipped hour runs at the end of the gap", newYork, "30 2 * * *", "2025-03-08T12:00:00Z", "03-09 03:00 -0400, 03-10 02:30 -0400"},
		{"and only once", newYork, "*/20 2,3 * * *", "2025-03-08T12:00:00Z", "03-09 03:00 -0400, 03-09 03:20 -0400"},
		{"a repeated hour runs once", newYork, "30 1 * * *", "2025-11-01T12:00:00Z", "11-02 01:30 -0400, 11-03 01:30 -0500"},
		{"also if it is set in the repeat", newYork, "30 1 * * *", "2025-11-02T06:10:00Z", "11-03 01:30 -0500"},
		{"no fixed hour goes on in a repeat", newYork, "30 * * * *", "2025-11-02T05:00:00Z", "11-02 01:30 -0400, 11-02 01:30 -0500, 11-02 02:30 -0500"},
		{"no fixed hour goes on past a gap", newYork, "30 * * * *", "2025-03-09T06:00:00Z", "03-09 01:30 -0500, 03-09 03:30 -0400"},
		{"a gap of half an hour", lordHowe, "15 2 * * *", "2025-10-04T00:00:00Z", "10-05 02:30 +1100, 10-06 02:15 +1100"},
		{"a repeat of half an hour", lordHowe, "45 1 * * *", "2025-04-05T00:00:00Z", "04-06 01:45 +1100, 04-07 01:45 +1030"},
		{"a day with no midnight", santiago, "@daily", "2025-09-06T12:00:00Z", "09-07 01:00 -0300, 09-08 00:00 -0300"},
		{"a day's last hour twice", santiago, "30 23 * * SAT", "2025-04-05T12:00:00Z", "04-05 23:30 -0300, 04-12 23:30 -0400"},
		{"a day that was left out", "Pacific/Apia", "0 9 * * *", "2011-12-29T20:00:00Z", "12-31 00:00 +1400, 12-31 09:00 +1400"},
		{"an interval knows no zone", newYork, "@every 1h", "2025-11-02T04:59:59Z", "11-02 01:00 -0400, 11-02 01:00 -0500"},
		{"the last of the month", "UTC", "0 0 L * *", "2028-01-31T00:00:00Z", "02-29 00:00 +0000, 03-31 00:00 +0000"},
		{"a day of the month or of the week", "UTC", "0 0 13 * FRI", "2025-01-04T00:00:00Z", "01-10 00:00 +0000, 01-13 00:00 +0000"},
		{"eight years between leap days", newYork, "0 0 29 2 *", "2096-03-01T00:00:00Z", "02-29 00:00 -0500"},
	} {
		timing, err := parseTiming(c.cron, c.zone)
		testenv.Must(t, err)
		zone, _ := loadZone(c.zone)
		var got []string
		for tick := at(t, c.from); len(got) <= strings.Count(c.want, ","); {
			tick = timing.after(tick)
			got = append(got, tick.In(zone).Format("01-02 15:04 -0700"))
		}
		if strings.Join(got, ", ") != c.want {
			t.Errorf("%s: %q in %s ticks at %q, want %s", c.name, c.cron, c.zone, got, c.want)
		}
	}
}

// model is a cron expression that is judged by looking at the clock once a minute.
type model struct{ minutes, hours, weekdays []int }

func randomModel(r *rand.Rand) model {
	some := func(pool ...int) []int {
		if r.IntN(3) == 0 {
			return nil
		}
		r.Shuffle(len(pool), func(i, j int) { pool[i], pool[j] = pool[j], pool[i] })
		return pool[:1+r.IntN(3)]
	}
	return model{some(0, 1, 15, 29, 30, 31, 45, 59), some(0, 1, 2, 3, 22, 23), some(0, 1, 5, 6)}
}

func (m model) String() string {
	field := func(values []int) string {
		if values == nil {
			return "*"
		}
		var texts []string
		for _, v := range values {
			texts = append(texts, strconv.Itoa(v))
		}
		return strings.Join(texts, ",")
	}
	return fmt.Sprintf("%s %s * * %s", field(m.minutes), field(m.hours), field(m.weekdays))
}

func (m model) matches(reading time.Time) bool {
	has := func(values []int, v int) bool { return values == nil || slices.Contains(values, v) }
	return has(m.minutes, reading.Minute()) && has(m.hours, reading.Hour()) && has(m.weekdays, int(reading.Weekday()))
}

func (m model) ticks(zone *time.Location, from, to time.Time) (ticks []time.Time) {
	readingAt := func(t time.Time) time.Time {
		local := t.In(zone)
		return time.Date(local.Year(), local.Month(), local.Day(), local.Hour(), local.Minute(), 0, 0, time.UTC)
	}
	start := from.Truncate(time.Minute).Add(-3 * time.Hour)
	passed := readingAt(start)
	for t := start; !t.After(to); t = t.Add(time.Minute) {
		due := m.hours == nil && m.matches(readingAt(t))
		for m.hours != nil && passed.Before(readingAt(t)) {
			passed = passed.Add(time.Minute)
			due = due || m.matches(passed)
		}
		if due && t.After(from) {
			ticks = append(ticks, t)
		}
	}
	return ticks
}

// zoneOfGo is a zone as a machine with no database gets it. It has rules where most machines have tables.
func zoneOfGo(t *testing.T, name string) *time.Location {
	archive, err := zip.OpenReader(filepath.Join(build.Default.GOROOT, "lib", "time", "zoneinfo.zip"))
	testenv.Must(t, err)
	defer archive.Close()
	data, err := fs.ReadFile(archive, name)
	testenv.Must(t, err)
	zone, err := time.LoadLocationFromTZData(name, data)
	testenv.Must(t, err)
	return zone
}

func TestTicksAgreeWithAClockThatIsReadEveryMinute(t *testing.T) {
	t.Parallel()
	r := rand.New(rand.NewPCG(11, 2027))
	for _, name := range []string{"America/New_York", "Australia/Lord_Howe", "America/Santiago"} {
		zone := zoneOfGo(t, name)
		// The end of a leap year is where Go's bounds of a zone go wrong.
		moments := []time.Time{at(t, "2028-12-31T12:00:00Z")}
		for hour := at(t, "2026-01-01T00:00:00Z"); hour.Year() < 2030; hour = hour.Add(time.Hour) {
			if hour.In(zone).IsDST() != hour.Add(time.Hour).In(zone).IsDST() {
				moments = append(moments, hour)
			}
		}
		if len(moments) != 9 {
			t.Fatalf("%s has %d clock changes in four years", name, len(moments)-1)
		}
		for _, moment := range moments {
			for i := range 24 {
				m, spread := randomModel(r), []time.Duration{3 * time.Hour, 50 * time.Hour}[i%2]
				from := moment.Add(2*time.Hour - time.Duration(r.Int64N(int64(spread))))
				to := moment.Add(26 * time.Hour)
				timing, err := parseCron(m.String(), zone)
				testenv.Must(t, err)
				got, want := ticksBetween(timing, from, to), m.ticks(zone, from, to)
				if !slices.EqualFunc(got, want, time.Time.Equal) {
					t.Fatalf("%q in %s after %s:\n got %v\nwant %v", m, name, from, got, want)
				}
				if len(want) > 0 && !latest(timing, want[0], to).Equal(want[len(want)-1]) {
					t.Fatalf("%q in %s: the latest by %s is %s, want %s", m, name, to, latest(timing, want[0], to), want[len(want)-1])
				}
			}
		}
	}
}

func TestZonesAreCompiledIn(t *testing.T) {
	t.Parallel()
	pkg, err := build.ImportDir(".", 0)
	testenv.Must(t, err)
	if !slices.Contains(pkg.Imports, "time/tzdata") {
		t.Error("a worker on a machine with no zone database could not advance a schedule")
	}
}

func TestKeyOfATickNeverChanges(t *testing.T) {
	t.Parallel()
	if got := Key("digest", at(t, "2027-01-04T09:00:00-05:00")); got != "tick:digest:2027-01-04T14:00:00Z" {
		t.Error(got)
	}
}
