package main

import (
	"fmt"
	"io"
	"math"
	"slices"
	"strconv"
	"strings"
)

// A report writes Markdown, and keeps the first error in doing so.
type report struct {
	w   io.Writer
	err error
}

// text writes a paragraph.
func (r *report) text(format string, args ...any) {
	if r.err == nil {
		_, r.err = fmt.Fprintf(r.w, format+"\n\n", args...)
	}
}

func (r *report) section(title, method string) {
	r.text("## %s\n\n%s", title, method)
}

// table takes the header as its first row, and leaves out columns that are empty below it.
func (r *report) table(rows [][]string) {
	lines := make([]string, len(rows))
	rule := ""
	for column := range rows[0] {
		if !slices.ContainsFunc(rows[1:], func(row []string) bool { return row[column] != "" }) {
			continue
		}
		width := 3
		for _, row := range rows {
			width = max(width, len([]rune(row[column])))
		}
		format, dashes := "| %*s ", strings.Repeat("-", width-1)+":"
		if column == 0 {
			format, dashes = "| %-*s ", strings.Repeat("-", width)
		}
		rule += "| " + dashes + " "
		for i, row := range rows {
			lines[i] += fmt.Sprintf(format, width, row[column])
		}
	}
	r.text("%s|", strings.Join(slices.Insert(lines, 1, rule), "|\n"))
}

// whole rounds a number that is not negative, and groups its digits.
func whole[N int | int64 | float64](n N) string {
	digits := strconv.FormatFloat(float64(n), 'f', 0, 64)
	for i := len(digits) - 3; i > 0; i -= 3 {
		digits = digits[:i] + "," + digits[i:]
	}
	return digits
}

func times(ratio float64) string { return fmt.Sprintf("%.2f×", ratio) }

func megabytes(bytes float64) string {
	if bytes == 0 {
		return ""
	}
	return whole(bytes/1e6) + " MB"
}

func verdict(target string, met bool) string {
	if met {
		return target + ": met"
	}
	return target + ": **missed**"
}

// A sample is one or more values of a figure.
type sample []float64

// quantile interpolates between the two nearest values.
func (s sample) quantile(q float64) float64 {
	sorted := slices.Sorted(slices.Values(s))
	rank, fraction := math.Modf(q * float64(len(s)-1))
	below, above := sorted[int(rank)], sorted[min(int(rank)+1, len(s)-1)]
	return below + fraction*(above-below)
}

func (s sample) median() float64 { return s.quantile(0.5) }

func (s sample) span() string { return whole(slices.Min(s)) + "–" + whole(slices.Max(s)) }
