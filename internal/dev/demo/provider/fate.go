package provider

import (
	"net/http"
	"slices"
	"time"
)

// Call is a request as it arrives.
type Call struct {
	Request
	Service string
	// Nth counts the service's calls for this customer, from 1.
	Nth int
}

// Fate is what becomes of a call. With the zero value it is paid and answered at once.
type Fate struct {
	Mishap Mishap
	// Delay passes between the payment and the answer.
	Delay time.Duration
	// Deduplicate answers with the reference's earlier payment, if it has one.
	Deduplicate bool
	// HiddenUntil has the next lookup miss the payment, if it comes before this time.
	HiddenUntil time.Time
}

// Mishap is a way in which a call goes wrong.
type Mishap string

// With these the payment is made.
const (
	None      Mishap = ""
	DropAfter Mishap = "drop-after"
	FailAfter Mishap = "500-after"
	Garbled   Mishap = "garbled" // The answer has no id.
	Hanging   Mishap = "hanging" // There is no answer, for as long as the caller waits.
	Late      Mishap = "late"    // It is made after the caller has given up, by LateBy at most.
)

// With these it is not.
const (
	DropBefore Mishap = "drop-before"
	FailBefore Mishap = "500-before"
	Invalid    Mishap = "invalid"
	Declined   Mishap = "declined"
	Throttled  Mishap = "throttled"
	Refused    Mishap = "refused"
)

// LateBy must be well inside the settle time of an effect that meets Late.
const LateBy = 2 * time.Second

var statuses = map[Mishap]int{
	FailAfter: http.StatusInternalServerError, FailBefore: http.StatusInternalServerError, Invalid: http.StatusBadRequest,
	Declined: http.StatusPaymentRequired, Throttled: http.StatusTooManyRequests, Refused: http.StatusServiceUnavailable,
}

func (m Mishap) paysAtOnce() bool {
	return slices.Contains([]Mishap{None, DropAfter, FailAfter, Garbled, Hanging}, m)
}
