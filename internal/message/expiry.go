package message

import (
	"fmt"
	"strings"
	"time"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/kit/text"
)

// Expiry reads the time by which a message's task must begin, if it has one.
func Expiry(header map[string][]string) (at time.Time, isSet bool, err error) {
	for name, values := range header {
		if len(name) != len(semel.HeaderExpires) || !strings.EqualFold(name, semel.HeaderExpires) {
			continue
		}
		for _, value := range values {
			parsed, err := time.Parse(time.RFC3339, strings.ToUpper(value)) // The RFC allows "t" and "z", which Go does not.
			if err != nil {
				return time.Time{}, false, fmt.Errorf("header %s is %q, which is not a time in RFC 3339, such as 2030-01-31T17:00:00Z",
					semel.HeaderExpires, text.Clip(value, 60))
			}
			if isSet && !parsed.Equal(at) {
				return time.Time{}, false, fmt.Errorf("header %s is given twice, with different times", semel.HeaderExpires)
			}
			at, isSet = parsed, true
		}
	}
	return at, isSet, nil
}
