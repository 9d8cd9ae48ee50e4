package admin

import (
	"fmt"
	"slices"
	"time"
)

// chartSpan is a stretch of time, and that of each bar.
type chartSpan struct {
	Name, Words, Each string
	Length            time.Duration
	minutesPerBar     int
	barsPerTick       int
	tickFormat        string
}

// chartSpans are those that the chart offers.
func chartSpans() []chartSpan {
	return []chartSpan{
		{"1h", "hour", "minute", time.Hour, 1, 10, "15:04"},
		{"6h", "6 hours", "5 minutes", 6 * time.Hour, 5, 12, "15:04"},
		{"24h", "24 hours", "20 minutes", 24 * time.Hour, 20, 12, "15:04"},
		{"7d", "7 days", "2 hours", 7 * 24 * time.Hour, 120, 12, "Jan 2"},
	}
}

// chart is stacked bars. Places are percentages of the plot, from its top left,
// so that it fills any width and its text keeps its size.
type chart struct {
	Total Minute
	Bars  []chartBar
	Lines []chartLine
	Ticks []chartTick
}

type chartBar struct {
	Minute
	X, Width string
	Parts    []chartPart
}

type chartPart struct{ Class, Y, Height string }

type chartLine struct {
	At    string
	Value int64
}

type chartTick struct{ At, Label string }

// DuplicateShare is the part of all finished arrivals that were duplicates.
func (c chart) DuplicateShare() string {
	return fmt.Sprintf("%.1f%%", 100*float64(c.Total.Duplicates)/float64(max(c.Total.Done+c.Total.GivenUp+c.Total.Duplicates, 1)))
}

// drawChart lays the minutes out as bars.
func drawChart(minutes []Minute, span chartSpan) (c chart) {
	add := func(to *Minute, m Minute) {
		to.Done, to.Duplicates, to.Parked = to.Done+m.Done, to.Duplicates+m.Duplicates, to.Parked+m.Parked
		to.GivenUp += m.GivenUp
	}
	var tallest int64
	for group := range slices.Chunk(minutes, span.minutesPerBar) {
		sum := Minute{At: group[0].At}
		for _, m := range group {
			add(&sum, m)
		}
		add(&c.Total, sum)
		tallest = max(tallest, sum.Done+sum.Duplicates+sum.GivenUp+sum.Parked)
		c.Bars = append(c.Bars, chartBar{Minute: sum})
	}
	percent := func(share float64) string { return fmt.Sprintf("%.2f%%", 100*share) }
	const lines = 4
	step := roundStep((tallest + lines - 1) / lines)
	for i := range int64(lines + 1) {
		c.Lines = append(c.Lines, chartLine{percent(1 - float64(i)/lines), i * step})
	}
	slot := 1 / float64(len(c.Bars))
	for i := range c.Bars {
		bar, y := &c.Bars[i], 1.0
		bar.X, bar.Width = percent((float64(i)+.12)*slot), percent(.76*slot)
		for j, n := range []int64{bar.Done, bar.Duplicates, bar.GivenUp, bar.Parked} {
			if height := float64(n) / float64(lines*step); n > 0 {
				y -= height
				bar.Parts = append(bar.Parts, chartPart{[]string{"done", "duplicates", "given-up", "parked"}[j], percent(y), percent(height)})
			}
		}
		if bar.At.Unix()/60/int64(span.minutesPerBar)%int64(span.barsPerTick) == 0 {
			c.Ticks = append(c.Ticks, chartTick{percent((float64(i) + .5) * slot), bar.At.UTC().Format(span.tickFormat)})
		}
	}
	return c
}

// roundStep is the least round number that is n or more.
func roundStep(n int64) int64 {
	for power := int64(1); ; power *= 10 {
		for _, tenths := range []int64{10, 12, 15, 20, 25, 30, 40, 50, 60, 80} {
			if step := tenths * power / 10; step >= n {
				return step
			}
		}
	}
}
