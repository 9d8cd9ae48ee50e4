package text

import (
	"fmt"
	"time"
)

// Count puts a number before a noun whose plural ends in s, as in "2 tasks".
func Count[N int | int64](n N, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return fmt.Sprintf("%d %s", n, noun)
}

// Seconds shows a sum of waits, to a tenth of a second. Many waits at once can add
// up to more than a Duration holds, so it stops at 200 years.
func Seconds(seconds float64) string {
	const most = 200 * 365 * 24 * time.Hour
	return time.Duration(min(seconds, most.Seconds()) * float64(time.Second)).Round(100 * time.Millisecond).String()
}

// Took is [Seconds] for how long a step took, which may be very short. It is empty for 0, which is not known.
func Took(seconds float64) string {
	took := time.Duration(seconds * float64(time.Second))
	switch {
	case took == 0:
		return ""
	case took < time.Second:
		return max(took.Round(time.Millisecond), time.Millisecond).String()
	}
	return Seconds(seconds)
}
