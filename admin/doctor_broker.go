package admin

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel/internal/broker"
	"github.com/semel/semel/internal/kit/text"
	"github.com/semel/semel/internal/schema"
)

const (
	// maxSubjects is how many outgoing subjects are looked up.
	maxSubjects = 200
	// A stream's maximum age is the longest outage that loses no task. Below
	// these it would not cover an incident, or a long weekend.
	shortOutage = time.Hour
	longOutage  = 72 * time.Hour
)

func (d *doctor) examineBroker(ctx context.Context) error {
	consumers, err := schema.ReadConsumers(ctx, d.db)
	if err != nil {
		return err
	}
	consumers = slices.DeleteFunc(consumers, func(c schema.Consumer) bool { return c.Stream == "" })
	destinations, err := readDestinations(ctx, d.db, maxSubjects)
	if err != nil {
		return err
	}
	used := len(consumers)+len(destinations) > 0
	if d.js == nil {
		d.report("broker", "NATS", "no worker or outbox has used it",
			fault{used, Warning, "broker", "it was not checked, since there is no connection", "Give the address of the broker."})
		return nil
	}
	err = d.pingBroker(ctx)
	d.report("broker", "NATS", "JetStream answers", unanswered(err),
		fault{!used, Warning, "unused", "no worker or outbox has used this schema, so no stream was checked", "Start a worker, and check again."})
	if err != nil {
		return ctx.Err()
	}

	names := d.examineDestinations(ctx, destinations)
	for _, c := range consumers {
		names[c.Stream] = true
	}
	for _, name := range slices.Sorted(maps.Keys(names)) {
		stream, err := d.js.Stream(ctx, name)
		if err != nil {
			d.report("stream", "stream "+name, "", missing(err, jetstream.ErrStreamNotFound, "stream_missing", "Create the stream."))
			continue
		}
		d.report("stream", "stream "+name, "its storage, replicas and limits are safe", streamFaults(stream.CachedInfo())...)
		for _, c := range consumers {
			if c.Stream == name {
				d.examineConsumer(ctx, c, stream.CachedInfo().Config)
			}
		}
	}
	return ctx.Err()
}

func unanswered(err error) fault {
	return fault{err != nil, Problem, "broker", fmt.Sprint("the broker did not tell: ", err),
		"Check that JetStream is up and enabled for this account, and that this user may read stream and consumer info."}
}

func missing(err, notFound error, check, fix string) fault {
	if errors.Is(err, notFound) {
		return fault{true, Problem, check, "the broker does not have it", fix}
	}
	return unanswered(err)
}

func streamFaults(info *jetstream.StreamInfo) []fault {
	c := info.Config
	age := Warning
	if c.MaxAge < shortOutage {
		age = Problem
	}
	return []fault{
		{c.Storage == jetstream.MemoryStorage, Problem, "memory_storage", "it is kept in memory, so a restart can lose its messages",
			"Create it with file storage."},
		{c.Replicas < 3, Warning, "replicas", fmt.Sprintf("it has %s, so losing a server can lose its messages or stop it", text.Count(max(c.Replicas, 1), "replica")),
			"Run a cluster, and give the stream 3 replicas."},
		{c.PersistMode == jetstream.AsyncPersistMode, Problem, "async_persist", "it acks a message before it has written it",
			"Create it with the default persist mode."},
		{c.NoAck, Problem, "no_ack", "it does not ack publishes, so no sender can tell that a message is stored", "Turn NoAck off."},
		{c.MaxAge > 0 && c.MaxAge < longOutage, age, "max_age", fmt.Sprintf("it drops messages after %s, handled or not", c.MaxAge),
			"Raise MaxAge above the longest outage that you must survive: 72h or more."},
		{(c.MaxMsgs > 0 || c.MaxBytes > 0) && c.Discard == jetstream.DiscardOld, Problem, "discard_old",
			"when it reaches MaxMsgs or MaxBytes it drops its oldest messages, handled or not",
			"Set its discard policy to new, so that the sender is refused instead."},
		{c.MaxMsgsPerSubject > 0 && !c.DiscardNewPerSubject, Problem, "max_per_subject",
			fmt.Sprintf("it keeps only the last %s of each subject, handled or not", text.Count(c.MaxMsgsPerSubject, "message")),
			"Remove MaxMsgsPerSubject, or set DiscardNewPerSubject."},
		{c.AllowRollup, Warning, "rollup", "a message with a rollup header deletes those before it", "Turn AllowRollup off."},
		{c.AllowMsgTTL, Warning, "message_ttl", "a message with a TTL header is dropped at that time, handled or not", "Send tasks with no Nats-TTL header."},
		{c.Retention == jetstream.InterestPolicy && info.State.Consumers == 0, Problem, "no_interest",
			"it has interest retention and no consumer, so it acks messages and drops them", "Create its consumers before anything is sent."},
	}
}

func (d *doctor) examineConsumer(ctx context.Context, c schema.Consumer, stream jetstream.StreamConfig) {
	kept := "for ever"
	if stream.MaxAge > 0 {
		kept = "for " + stream.MaxAge.String()
	}
	faults := []fault{{
		stream.Retention == jetstream.LimitsPolicy && (stream.MaxAge == 0 || stream.MaxAge > c.Retention), Warning, "retention",
		fmt.Sprintf("keys are kept for %s and the stream keeps messages %s, so a rewind would hold old tasks as too_old", c.Retention, kept),
		"Set the stream's MaxAge no higher than the consumer's Retention.",
	}}
	switch durable, err := d.js.Consumer(ctx, c.Stream, c.Durable); {
	case errors.Is(err, jetstream.ErrNotPullConsumer):
		faults = append(faults, durableFault(broker.Push))
	case err != nil:
		faults = append(faults, missing(err, jetstream.ErrConsumerNotFound, "durable_missing", "Start a worker, which creates the durable "+c.Durable+"."))
	default:
		for _, flaw := range broker.Flaws(&durable.CachedInfo().Config, &stream, int(d.js.Conn().MaxPayload())) {
			faults = append(faults, durableFault(flaw))
		}
	}
	d.report("consumer", "consumer "+c.Name, "its durable's settings and its retention are safe", faults...)
}

func durableFault(flaw broker.Flaw) fault {
	severity := Warning
	if flaw.Unsafe {
		severity = Problem
	}
	return fault{true, severity, flaw.Check, "its durable " + flaw.Problem, flaw.Fix}
}
