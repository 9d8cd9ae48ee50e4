package text

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"time"
)

var daysOrWeeks = regexp.MustCompile(`[0-9.]+[dw]`)

// ParseDuration is [time.ParseDuration] for what a person types. It also takes days of 24
// hours and weeks, as in 7d or 1w, and spaces.
func ParseDuration(typed string) (time.Duration, error) {
	inHours := daysOrWeeks.ReplaceAllStringFunc(strings.ReplaceAll(typed, " ", ""), func(part string) string {
		n, err := strconv.ParseFloat(part[:len(part)-1], 64)
		if err != nil {
			return part
		}
		if strings.HasSuffix(part, "w") {
			n *= 7
		}
		return strconv.FormatFloat(24*n, 'f', -1, 64) + "h"
	})
	d, err := time.ParseDuration(inHours)
	if err != nil {
		return 0, fmt.Errorf("%q is not a length of time such as 90s, 2h or 7d", Clip(typed, 40))
	}
	return d, nil
}
