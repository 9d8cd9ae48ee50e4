package broker

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel/internal/kit/text"
	"github.com/semel/semel/internal/message/subject"
)

// maxAckPending is high because each worker bounds what it holds, and tasks
// that wait are parked, not pending.
const maxAckPending = 100_000

// refusal is a problem with NATS that waiting will not mend.
type refusal struct{ error }

func refuse(format string, args ...any) error { return &refusal{fmt.Errorf(format, args...)} }

func refuseFlaw(flaw Flaw) error { return refuse("it %s. %s", flaw.Problem, flaw.Fix) }

func (r *refusal) Unwrap() error { return r.error }

var errClosed = refuse("the NATS connection has closed for good; connect with nats.MaxReconnects(-1) to outlast any outage")

func checkName(field, name string) error {
	if name == "" || len(name) > 255 || strings.ContainsAny(name, `.*>/\ `) || text.Safe(name) != name {
		return fmt.Errorf(`semel: Config.%s is %q; it must be 1 to 255 bytes with no white space and none of . * > / \`, field, text.Clip(name, 40))
	}
	return nil
}

// Refused reports whether an error of Bind is one that waiting will not mend.
func Refused(err error) bool { return errors.As(err, new(*refusal)) }

// Bind finds the durable for the first time. A failure that is no refusal shows in Unreachable.
func (f *Feed) Bind(ctx context.Context) error { return f.starting(ctx, f.bind(ctx)) }

func (f *Feed) starting(ctx context.Context, err error) error {
	if Refused(err) {
		return err
	}
	if ctx.Err() != nil {
		return ctx.Err()
	}
	return f.link.Set(err)
}

// bindWait bounds all the questions of one look at the durable.
const bindWait = 3 * time.Second

func (f *Feed) stream(ctx context.Context) (jetstream.Stream, error) {
	conn := f.cfg.JetStream.Conn()
	switch err := CheckVersion(conn.ConnectedServerVersion()); {
	case conn.IsClosed():
		return nil, errClosed
	case !conn.IsConnected():
		return nil, errDisconnected
	case err != nil:
		return nil, &refusal{err}
	}
	stream, err := f.cfg.JetStream.Stream(ctx, f.cfg.Stream)
	if errors.Is(err, jetstream.ErrStreamNotFound) || errors.Is(err, jetstream.ErrJetStreamNotEnabledForAccount) {
		return nil, refuse("stream %s: %w", f.cfg.Stream, err)
	}
	if err != nil {
		return nil, fmt.Errorf("stream %s: %w", f.cfg.Stream, err)
	}
	return stream, nil
}

// bind creates the durable or checks the one that is there.
func (f *Feed) bind(ctx context.Context) error {
	cfg := &f.cfg
	ctx, cancel := context.WithTimeout(ctx, bindWait)
	defer cancel()
	stream, err := f.stream(ctx)
	if err != nil {
		return err
	}
	info := stream.CachedInfo()
	durable, err := f.findOrCreate(ctx, stream, info)
	var had []string
	if err == nil {
		had = Filter(&durable.CachedInfo().Config)
		durable, err = f.update(ctx, stream, durable)
	}
	if err == nil {
		err = checkDurable(&durable.CachedInfo().Config, cfg.Handled(), &info.Config, int(cfg.JetStream.Conn().MaxPayload()))
	}
	if err == nil {
		err = f.planEarlier(ctx, stream, had, &durable.CachedInfo().Config)
	}
	if apiErr, ok := errors.AsType[*jetstream.APIError](err); ok && apiErr.Code == 400 && !errors.Is(err, jetstream.ErrConsumerExists) {
		err = &refusal{err}
	}
	if err != nil {
		return fmt.Errorf("durable %s on stream %s: %w", cfg.Durable, cfg.Stream, err)
	}
	if f.bound == nil && mayDropTasks(&info.Config) {
		f.cfg.Logger.Warn("semel: the stream has limits that can delete a task before it has run", "stream", cfg.Stream)
	}
	f.bound, f.boundAt, f.streamSeen = durable.CachedInfo(), time.Now(), Seen(info)
	f.held.ackWait.Store(int64(f.bound.Config.AckWait))
	return nil
}

func (f *Feed) findOrCreate(ctx context.Context, stream jetstream.Stream, info *jetstream.StreamInfo) (jetstream.Consumer, error) {
	durable, err := stream.Consumer(ctx, f.cfg.Durable)
	switch {
	case errors.Is(err, jetstream.ErrNotPullConsumer):
		return nil, refuseFlaw(Push)
	case !errors.Is(err, jetstream.ErrConsumerNotFound):
		return durable, err
	case f.bound != nil && f.bound.Config.Metadata[OwnerKey] == "" && !Began(info).After(f.streamSeen):
		return nil, refuse("it was deleted, and Semel did not create it; a new one would start over, with tasks that ran before Semel kept their keys")
	}
	config := jetstream.ConsumerConfig{
		Durable: f.cfg.Durable, AckPolicy: jetstream.AckExplicitPolicy, AckWait: f.cfg.Lease, MaxDeliver: -1,
		MaxAckPending: within(maxAckPending, info.Config.ConsumerLimits.MaxAckPending), Metadata: map[string]string{OwnerKey: f.cfg.Owner},
	}
	setFilter(&config, f.filter())
	if f.start > 1 && f.bound == nil {
		config.DeliverPolicy, config.OptStartSeq = jetstream.DeliverByStartSequencePolicy, f.start
	}
	durable, err = stream.CreateConsumer(ctx, config)
	const aboveTheLimit = 10121 // of the account or the server
	if apiErr, ok := errors.AsType[*jetstream.APIError](err); ok && apiErr.ErrorCode == aboveTheLimit {
		config.MaxAckPending = 0
		durable, err = stream.CreateConsumer(ctx, config)
	}
	if err == nil {
		f.warnOfUnheard(info, nil)
	}
	return durable, err
}

// warnOfUnheard follows a change to the durable, whose filter was had. An interest stream
// acks and drops what no filter takes, so no producer has been told of a loss.
func (f *Feed) warnOfUnheard(stream *jetstream.StreamInfo, had []string) {
	added := slices.DeleteFunc(f.filter(), func(pattern string) bool { return subject.AnyCovers(had, pattern) })
	if stream.Config.Retention == jetstream.InterestPolicy && stream.State.LastSeq > 0 && len(added) > 0 {
		f.cfg.Logger.Warn("semel: the stream has interest retention, so it may have dropped the tasks that were sent on these subjects "+
			"until now; have them sent again under the same keys", "stream", f.cfg.Stream, "subjects", added)
	}
}

// update widens the filter of Semel's own durable for a new handler. It sets the
// ack wait at the start and later only lowers it, so that copies with two settings do not fight.
func (f *Feed) update(ctx context.Context, stream jetstream.Stream, durable jetstream.Consumer) (jetstream.Consumer, error) {
	config := durable.CachedInfo().Config
	owner := config.Metadata[OwnerKey]
	if err := f.checkOwner(&config); err != nil || owner == "" {
		return durable, err
	}
	has := Filter(&config)
	wider := subject.Reduce(slices.Concat(has, f.filter()))
	tooLong := f.cfg.KeepLease && config.AckWait > f.cfg.Lease
	newLease := (tooLong || f.bound == nil && config.AckWait != f.cfg.Lease) && len(config.BackOff) == 0
	if owner == f.cfg.Owner && !newLease && slices.Equal(wider, subject.Reduce(has)) {
		return durable, nil
	}
	setFilter(&config, wider)
	config.Metadata[OwnerKey] = f.cfg.Owner
	if newLease {
		config.AckWait = f.cfg.Lease
	}
	durable, err := stream.UpdateConsumer(ctx, config)
	if err == nil {
		f.warnOfUnheard(stream.CachedInfo(), has)
	}
	return durable, err
}

func (f *Feed) checkOwner(config *jetstream.ConsumerConfig) error {
	owner := config.Metadata[OwnerKey]
	if owner == "" || owner == f.cfg.Owner || owner == f.cfg.FormerOwner {
		return nil
	}
	return refuse("it belongs to the consumer %q, whose keys are not this one's, so a task could run under both; "+
		"choose another Config.Durable, or set Config.FormerName if that consumer has been renamed", owner)
}

func (f *Feed) filter() []string {
	if len(f.cfg.Subjects) > 0 {
		return subject.Reduce(f.cfg.Subjects)
	}
	return subject.Reduce(f.cfg.Handled())
}

func setFilter(c *jetstream.ConsumerConfig, filter []string) {
	c.FilterSubject, c.FilterSubjects = "", filter
	if len(filter) == 1 {
		c.FilterSubject, c.FilterSubjects = filter[0], nil
	}
}

// checkDurable refuses the settings under which a task could be lost or stranded.
func checkDurable(c *jetstream.ConsumerConfig, patterns []string, stream *jetstream.StreamConfig, maxPayload int) error {
	if stream.NoAck {
		return refuse("the stream has NoAck set, so a producer cannot know that a task is stored")
	}
	for _, flaw := range Flaws(c, stream, maxPayload) {
		if flaw.Unsafe {
			return refuseFlaw(flaw)
		}
	}
	filter := Filter(c)
	for _, pattern := range patterns {
		if !slices.ContainsFunc(filter, func(f string) bool { return subject.Covers(f, pattern) || subject.Covers(pattern, f) }) {
			return refuse("its FilterSubject %s leaves out the handler for %s", strings.Join(filter, ", "), pattern)
		}
	}
	return nil
}
