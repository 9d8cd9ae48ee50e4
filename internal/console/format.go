package console

import (
	"bytes"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/semel/semel/internal/kit/text"
)

// shownBytes is the most of one value that a page shows.
const shownBytes = 16 << 10

// showData lays JSON out, and shows what is not text as a hex dump.
func showData(d []byte) string {
	shown, size := d, len(d)
	var laidOut bytes.Buffer
	switch {
	case !utf8.Valid(d):
		shown = d[:min(size, shownBytes/4)]
		laidOut.WriteString(hex.Dump(shown))
	case size > shownBytes:
		shown = bytes.ToValidUTF8(d[:shownBytes], nil)
		laidOut.Write(shown)
	// The layout of deep nesting grows with the square of the depth.
	case bytes.Count(d, []byte("["))+bytes.Count(d, []byte("{")) > 200 || json.Indent(&laidOut, d, "", "  ") != nil:
		laidOut.Write(d)
	}
	s := showLines(laidOut.String())
	if len(shown) < size {
		s += fmt.Sprintf("\n… and %s more", showPlural(size-len(shown), "byte"))
	}
	return s
}

// showLines is [text.Safe] that keeps line breaks and indentation.
func showLines(s string) string {
	lines := strings.Split(strings.TrimRight(s, "\n"), "\n")
	for i, line := range lines {
		lines[i] = text.Safe(strings.ReplaceAll(line, "\t", "    "))
	}
	return strings.Join(lines, "\n")
}

// phrase is a part of a sentence. Code is set if it stood between backticks.
type phrase struct {
	Text string
	Code bool
}

func showPhrases(sentence string) (phrases []phrase) {
	for i, part := range strings.Split(text.Safe(sentence), "`") {
		phrases = append(phrases, phrase{part, i%2 == 1})
	}
	return phrases
}

func showNumber(n int64) string {
	s := strconv.FormatInt(n, 10)
	for i := len(s) - 3; i > 0; i -= 3 {
		s = s[:i] + "," + s[i:]
	}
	return s
}

func showPlural(n int, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return showNumber(int64(n)) + " " + noun
}

func showDuration(d time.Duration) string {
	switch {
	case d < time.Minute:
		return fmt.Sprintf("%d s", max(d, 0)/time.Second)
	case d < 2*time.Hour:
		return fmt.Sprintf("%d min", d/time.Minute)
	case d < 48*time.Hour:
		return fmt.Sprintf("%d h", d/time.Hour)
	}
	return fmt.Sprintf("%d days", d/(24*time.Hour))
}

// toneOf is the style of a state.
func toneOf(state string) string {
	switch state {
	case "done", "sent", "ok", "delivered":
		return "good"
	case "dead", "stuck", "rejected", "failed", "problem":
		return "bad"
	case "held", "unknown", "conflict", "warning", "late", "refused":
		return "warn"
	case "running", "retrying", "calling", "sending", "waiting", "undoing":
		return "busy"
	}
	return "plain"
}
