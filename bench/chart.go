package main

import (
	"cmp"
	"fmt"
	"html"
	"slices"
	"strings"
)

// The chart has a background of its own: an SVG shown as an image cannot know
// the colour of the page, and no one text colour reads well on light and dark.
const (
	paper, edge, ink, faint            = "#ffffff", "#d0d7de", "#1f2328", "#59636e"
	semelFill, peerFill, unguardedFill = "#0969da", "#6e7781", "#d0d7de"

	chartWidth, margin, barsLeft, longestBar = 820, 24, 260, 410
	barsTop, rowHeight, barHeight            = 84, 30, 20
)

// chart draws the median rates as bars, fastest first.
func chart(all []series) string {
	base := rateOf(all, "baseline")
	all = slices.SortedStableFunc(slices.Values(all), func(a, b series) int {
		return cmp.Compare(b.rates().median(), a.rates().median())
	})
	var fastest float64
	for _, s := range all {
		fastest = max(fastest, slices.Max(s.rates()))
	}
	x := func(rate float64) float64 { return barsLeft + rate/fastest*longestBar }
	legendTop := barsTop + len(all)*rowHeight + 14
	height := legendTop + 12 + margin

	var svg strings.Builder
	line := func(format string, args ...any) { fmt.Fprintf(&svg, format+"\n", args...) }
	text := func(x float64, y int, attributes, content string) {
		line(`<text x="%.1f" y="%d" %s>%s</text>`, x, y, attributes, html.EscapeString(content))
	}
	const title = "Orders a second"
	note := `font-size="13" fill="` + faint + `"`

	line(`<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" viewBox="0 0 %[1]d %[2]d" role="img" `+
		`font-family="system-ui, Helvetica, Arial, sans-serif" font-size="14" fill="%s">`, chartWidth, height, ink)
	line(`<title>%s</title>`, title)
	line(`<rect x="0.5" y="0.5" width="%d" height="%d" rx="8" fill="%s" stroke="%s"/>`, chartWidth-1, height-1, paper, edge)
	text(margin, 38, `font-size="18" font-weight="600"`, title)
	text(margin, 60, note, fmt.Sprintf("One insert and one outgoing message each, with 10%% duplicates. Median and range; runs of each: %d.", len(all[0].results)))

	for i, s := range all {
		top, rates := barsTop+i*rowHeight, s.rates()
		fill, weight := peerFill, `font-weight="400"`
		switch {
		case s.isSemel():
			fill, weight = semelFill, `font-weight="600"`
		case s.unprotected:
			fill = unguardedFill
		}
		value := whole(rates.median())
		switch {
		case s.name == "baseline":
			value += " (baseline)"
		case base > 0:
			value += fmt.Sprintf(" (%.1f×)", rates.median()/base)
		}
		low, high := x(slices.Min(rates)), x(slices.Max(rates))
		text(barsLeft-10, top+15, `text-anchor="end" `+weight, s.label)
		line(`<rect x="%d" y="%d" width="%.1f" height="%d" rx="2" fill="%s"/>`, barsLeft, top, x(rates.median())-barsLeft, barHeight, fill)
		line(`<path d="M%.1f %d H%.1f" stroke="%s" stroke-width="1.5"/>`, low, top+barHeight/2, high, ink)
		text(high+8, top+15, weight, value)
	}

	for _, entry := range []struct {
		left        int
		fill, label string
	}{
		{barsLeft, semelFill, "Semel"},
		{barsLeft + 85, peerFill, "Others that absorb duplicates"},
		{barsLeft + 310, unguardedFill, "Duplicates are done twice"},
	} {
		line(`<rect x="%d" y="%d" width="12" height="12" rx="2" fill="%s"/>`, entry.left, legendTop, entry.fill)
		text(float64(entry.left+18), legendTop+11, note, entry.label)
	}
	line(`</svg>`)
	return svg.String()
}
