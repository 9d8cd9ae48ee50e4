package admin

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel/internal/broker"
	"github.com/semel/semel/internal/kit/text"
)

// shortWindow is the server's default duplicate window. A shorter one is outlasted
// by an ordinary partition, or by a relay that is paused for a moment.
const shortWindow = 2 * time.Minute

// examineDestinations returns the streams that the outbox sends to.
func (d *doctor) examineDestinations(ctx context.Context, destinations []destination) map[string]bool {
	subjects := map[string][]string{}
	var faults []fault
	for _, to := range destinations {
		name, err := d.streamFor(ctx, to)
		if errors.Is(err, jetstream.ErrStreamNotFound) {
			faults = append(faults, fault{true, Problem, "no_stream",
				fmt.Sprintf("no stream takes %s, which has %s", to.Subject, text.Count(to.Unsent, "unsent message")),
				"Create a stream for the subject, or add it to one."})
		} else if err != nil {
			faults = append(faults, unanswered(err))
			break
		} else {
			subjects[name] = append(subjects[name], to.Subject)
		}
	}
	if len(destinations) > 0 {
		d.report("no_stream", "outgoing subjects", "a stream takes each of the "+text.Count(len(destinations), "subject")+" checked", faults...)
	}
	streams := map[string]bool{}
	for _, name := range slices.Sorted(maps.Keys(subjects)) {
		streams[name] = true
		if stream, err := d.js.Stream(ctx, name); err == nil { // The check of all streams reports an error.
			d.examineFence(&stream.CachedInfo().Config)
			d.examineListeners(ctx, stream, subjects[name])
		}
	}
	return streams
}

// streamFor prefers the stream that last acked a subject, since the server may map
// it.
func (d *doctor) streamFor(ctx context.Context, to destination) (string, error) {
	listed, err := d.js.StreamNameBySubject(ctx, to.Subject)
	if to.AckedBy == "" || to.AckedBy == listed || to.NoStream {
		return listed, err
	}
	_, ackedErr := d.js.Stream(ctx, to.AckedBy)
	if errors.Is(ackedErr, jetstream.ErrStreamNotFound) {
		return listed, err
	}
	return to.AckedBy, ackedErr
}

func (d *doctor) examineFence(config *jetstream.StreamConfig) {
	const howToFence = "Set AllowAtomicPublish and the metadata " + broker.FenceKey + "=10s, on NATS 2.14 or later, with no RePublish."
	fence, err := broker.Fence(config)
	well := fmt.Sprintf("it is not fenced, so its duplicate window of %s is what stops a late copy", config.Duplicates)
	if fence > 0 {
		well = "it is fenced, so a relay that was taken over can store no late copy"
	}
	d.report("fence", "stream "+config.Name, well,
		fault{err != nil, Problem, "fence", fmt.Sprint("it asks for a fence and has none: ", err), howToFence},
		fault{fence == 0 && config.Duplicates < shortWindow, Warning, "duplicate_window",
			fmt.Sprintf("it is not fenced, and a publish that is held up for longer than its duplicate window of %s can be stored twice", config.Duplicates),
			"Raise its duplicate window to 2m or more, or fence it: " + howToFence})
}

func (d *doctor) examineListeners(ctx context.Context, stream jetstream.Stream, subjects []string) {
	info := stream.CachedInfo()
	if info.Config.Retention != jetstream.InterestPolicy || info.State.Consumers == 0 { // The latter is reported as no_interest.
		return
	}
	ctx, cancel := context.WithTimeout(ctx, brokerWait)
	defer cancel()
	filters, err := broker.Listeners(ctx, stream)
	unheard := slices.DeleteFunc(subjects, func(subject string) bool { return broker.Heard(&info.Config, filters, subject) })
	d.report("no_listener", "stream "+info.Config.Name, "a consumer takes each subject that the outbox sends to it",
		fault{err != nil, Warning, "no_listener", fmt.Sprint("it has interest retention, and its consumers could not be listed: ", err),
			"Allow $JS.API.CONSUMER.LIST for it, to this user and to the workers."},
		fault{err == nil && len(unheard) > 0, Warning, "no_listener",
			"it has interest retention and no consumer for " + strings.Join(unheard, ", ") + ", so events there are dropped and handoffs are stuck",
			"Create a consumer whose filter takes these subjects."})
}
