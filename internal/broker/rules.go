package broker

import (
	"cmp"
	"fmt"
	"time"

	"github.com/nats-io/nats.go/jetstream"
)

// Flaw is a setting of a durable that bears on Semel's guarantees.
type Flaw struct {
	// Check is a name for scripts, which does not change with the wording.
	Check string
	// Unsafe is set if a task could be lost or stranded, so that a worker refuses the durable.
	Unsafe bool
	// Problem has the durable as its subject, and names the setting. Fix is whole sentences.
	Problem, Fix string
}

const recreate = "Create the durable anew, starting at the first message that was not handled."

// Push is the flaw of a push consumer, whose settings the client does not give.
var Push = Flaw{"push", true, "has a DeliverSubject, and Semel needs a pull consumer", recreate}

// Flaws is the rules for a durable, by which a worker starts and the doctor
// examines. maxPayload is the server's limit on a message.
func Flaws(c *jetstream.ConsumerConfig, stream *jetstream.StreamConfig, maxPayload int) []Flaw {
	const unsafe, tolerated = true, false
	imposedThreshold := stream.ConsumerLimits.InactiveThreshold
	pausedUntil := *cmp.Or(c.PauseUntil, new(time.Time))
	rules := []struct {
		broken bool
		Flaw
	}{
		{c.AckPolicy != jetstream.AckExplicitPolicy, Flaw{"ack_policy", unsafe,
			fmt.Sprintf("has the AckPolicy %s, which acks tasks that have not committed; it must be explicit", c.AckPolicy), recreate}},
		{c.HeadersOnly, Flaw{"headers_only", unsafe,
			"has HeadersOnly set, so tasks would come without their payloads", recreate}},
		{c.MaxDeliver > 0, Flaw{"max_deliver", unsafe,
			fmt.Sprintf("has a MaxDeliver of %d, after which the server strands a task", c.MaxDeliver),
			"Set MaxDeliver to -1, and set Config.MaxAttempts."}},
		{len(c.BackOff) > 0, Flaw{"backoff", unsafe,
			"has a BackOff, which replaces AckWait and distorts delays", "Remove BackOff, and set Config.MinBackoff."}},
		{c.InactiveThreshold > 0 && c.InactiveThreshold != imposedThreshold, Flaw{"inactive_threshold", unsafe,
			fmt.Sprintf("has an InactiveThreshold of %s, so an outage would delete it", c.InactiveThreshold), "Set InactiveThreshold to 0."}},
		{c.InactiveThreshold > 0 && c.InactiveThreshold == imposedThreshold, Flaw{"inactive_threshold", tolerated,
			fmt.Sprintf("is deleted after %s with no pull, by the stream's ConsumerLimits.InactiveThreshold; "+
				"a new one starts over, and an interest stream drops its tasks meanwhile", imposedThreshold),
			"Remove that limit from the stream, and then from the durable, or raise it above the longest outage."}},
		{len(c.PriorityGroups) > 0, Flaw{"priority_groups", unsafe,
			"has PriorityGroups, which Semel's pulls do not name", recreate}},
		{c.MaxRequestMaxBytes > 0 && c.MaxRequestMaxBytes <= maxPayload, Flaw{"max_request_bytes", unsafe,
			fmt.Sprintf("has a MaxRequestMaxBytes of %d, so a larger task would block it", c.MaxRequestMaxBytes), "Set MaxRequestMaxBytes to 0."}},
		{c.MemoryStorage, Flaw{"durable_in_memory", tolerated,
			"keeps its place in memory, so a restart can lose it", recreate}},
		{c.DeliverPolicy != jetstream.DeliverAllPolicy, Flaw{"deliver_policy", tolerated,
			"did not start at the stream's first message", "If earlier tasks must run: " + recreate}},
		{pausedUntil.After(time.Now()), Flaw{"durable_paused", tolerated,
			"is paused until " + pausedUntil.UTC().Format(time.RFC3339), "Resume it when its tasks should run again."}},
	}
	var flaws []Flaw
	for _, rule := range rules {
		if rule.broken {
			flaws = append(flaws, rule.Flaw)
		}
	}
	return flaws
}

// mayDropTasks reports whether a stream has limits that delete a message whether
// or not it was handled.
func mayDropTasks(c *jetstream.StreamConfig) bool {
	bounded := max(c.MaxMsgs, c.MaxBytes, c.MaxMsgsPerSubject) > 0
	return c.MaxAge > 0 || bounded && c.Discard == jetstream.DiscardOld
}
