package demo

import (
	"fmt"
	"io"
	"strings"
	"time"
)

// The terminal's codes for styles.
const (
	bold  = "1"
	faint = "2"
	red   = "1;31"
	green = "1;32"
)

// screen writes the demo's output, in at most 80 columns.
type screen struct {
	out             io.Writer
	terminal, color bool
	// failed is told when the output is gone, as after `| head`.
	failed func(error)

	drawn time.Time // of the last progress; zero between acts
}

// bar is one side's progress.
type bar struct {
	name               string
	done, total, kills int
}

func (s *screen) say(format string, args ...any) {
	if _, err := fmt.Fprintf(s.out, format+"\n", args...); err != nil {
		s.failed(err)
	}
}

func (s *screen) paint(style, text string) string {
	if !s.color {
		return text
	}
	return "\x1b[" + style + "m" + text + "\x1b[0m"
}

// progress redraws two bars on a terminal, and adds a line now and then elsewhere.
func (s *screen) progress(bars [2]bar, last bool) {
	switch {
	case s.terminal:
		up := "\x1b[2A"
		if s.drawn.IsZero() {
			up = ""
		}
		s.say("%s%s\n%s", up, s.draw(bars[plain]), s.draw(bars[withSemel]))
	case last || !s.drawn.IsZero() && time.Since(s.drawn) > 2*time.Second:
		s.say("  %s   |   %s", bars[plain].brief(), bars[withSemel].brief())
	case !s.drawn.IsZero():
		return
	}
	if s.drawn = time.Now(); last {
		s.drawn = time.Time{}
	}
}

func (b bar) brief() string {
	return fmt.Sprintf("%s %3d%%, %2d killed", b.name, 100*b.done/b.total, b.kills)
}

func (s *screen) draw(b bar) string {
	const width = 28
	full := min(width, width*b.done/b.total)
	return fmt.Sprintf("\r  %-19s %s%s %*d/%d %3d killed\x1b[K", b.name,
		strings.Repeat("█", full), s.paint(faint, strings.Repeat("░", width-full)), len(fmt.Sprint(b.total)), b.done, b.total, b.kills)
}

func (s *screen) table(sides [2]string, results []result) {
	const columns = "  found   lost  doubled"
	s.say("\n  %-24s%s", "", s.paint(bold, fmt.Sprintf("%*s    %*s", len(columns), sides[plain], len(columns), sides[withSemel])))
	s.say("  %-24s%s", "", s.paint(faint, columns+"    "+columns))
	for _, r := range results {
		s.say("  %-24s%s    %s", r.what, s.cells(r.tallies[plain]), s.cells(r.tallies[withSemel]))
	}
}

func (s *screen) cells(t tally) string {
	damage := func(width, n int) string {
		style := green
		if n > 0 {
			style = red
		}
		return s.paint(style, fmt.Sprintf("%*d", width, n))
	}
	return fmt.Sprintf("%7d", t.found) + damage(7, t.lost) + damage(9, t.doubled)
}
