package telemetry

import (
	"context"
	"slices"
	"sync"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"

	"github.com/semel/semel/internal/schema"
)

// No label holds a key, a scope or a subject: their number has no bound.
type instruments struct {
	tasks, duplicates, effects, consumed, attempted, sent, unverified metric.Int64Counter
	processing, serving, sending, limited                             metric.Float64Histogram

	purgeFailures, stuck, toolRequests, problems, progress metric.Int64Counter

	parked, inWait, waiting, unknown metric.Int64ObservableGauge
	parkedAge, lag                   metric.Float64ObservableGauge

	// Label sets are costly to build, and there are few.
	taskLabels sync.Map // taskKind -> *taskLabels
	sendLabels metric.MeasurementOption
}

type taskKind struct {
	route, outcome, errorType string
	reason                    schema.Reason
	request                   bool
}

// taskLabels has one set for Semel's counters and one for the conventions' metrics.
type taskLabels struct{ own, conventional metric.MeasurementOption }

func (t *Telemetry) makeInstruments() (errs []error) {
	counter := func(name, unit, about string) metric.Int64Counter {
		c, err := t.meter.Int64Counter(name, metric.WithUnit(unit), metric.WithDescription(about))
		errs = append(errs, err)
		return c
	}
	gauge := func(name, unit, about string) metric.Int64ObservableGauge {
		g, err := t.meter.Int64ObservableGauge(name, metric.WithUnit(unit), metric.WithDescription(about))
		errs = append(errs, err)
		return g
	}
	age := func(name, about string) metric.Float64ObservableGauge {
		g, err := t.meter.Float64ObservableGauge(name, metric.WithUnit("s"), metric.WithDescription(about))
		errs = append(errs, err)
		return g
	}
	duration := func(name, about string) metric.Float64Histogram {
		// The conventions' boundaries, and more for handlers that take minutes.
		h, err := t.meter.Float64Histogram(name, metric.WithUnit("s"), metric.WithDescription(about),
			metric.WithExplicitBucketBoundaries(.005, .01, .025, .05, .075, .1, .25, .5, .75, 1, 2.5, 5, 7.5, 10, 30, 60, 300))
		errs = append(errs, err)
		return h
	}
	t.tasks = counter("semel.tasks", "{task}", "Tasks and requests, by outcome.")
	t.duplicates = counter("semel.duplicates", "{task}", "Duplicates answered from the inbox.")
	t.effects = counter("semel.effect.calls", "{call}", "Outside calls, by outcome.")
	t.consumed = counter("messaging.client.consumed.messages", "{message}", "Messages taken up, from the broker or from parking.")
	t.attempted = counter("messaging.client.sent.messages", "{message}", "Publishes that the relay attempted.")
	t.sent = counter("semel.outbox.sent", "{message}", "Messages that the relay knows to be in their stream.")
	t.unverified = counter("semel.outbox.unverified", "{message}", "Messages published with no proof that an earlier copy was not stored.")
	t.stuck = counter("semel.outbox.stuck", "{message}", "Tries after which a message stayed in the outbox, by reason.")
	t.purgeFailures = counter("semel.purge.failures", "{round}", "Rounds of purging that failed.")
	t.toolRequests = counter("semel.mcp.requests", "{request}", "Requests for a tool, by what the MCP gateway did with them.")
	t.problems = counter("semel.request.problems", "{request}", "HTTP and gRPC requests that Semel answered in place of their handler, by code.")
	t.progress = counter("semel.progress.events", "{event}", "Events of progress that were stored or refused, and resets.")
	t.parked = gauge("semel.parked", "{task}", "Parked tasks, by state and reason.")
	t.inWait = gauge("semel.waiting", "{task}", "Tasks that wait for a signal, a child or a time.")
	t.parkedAge = age("semel.parked.age", "Age of the oldest parked task.")
	t.waiting = gauge("semel.outbox.waiting", "{message}", "Messages that are due and not yet sent.")
	t.lag = age("semel.outbox.lag", "Age of the oldest message that is due and not yet sent.")
	t.unknown = gauge("semel.effect.unknown", "{effect}", "Effects whose outcome is unknown.")
	t.processing = duration("messaging.process.duration", "Time from a task's claim to its outcome.")
	t.serving = duration("semel.request.duration", "Time from a request's claim to its outcome.")
	t.sending = duration("messaging.client.operation.duration", "Time from a publish to the broker's answer.")
	t.limited = duration("semel.limit.wait", "Time by which a limit put a call off, in place or by parking its task.")
	t.sendLabels = labelsOfSend("")
	return errs
}

func (t *Telemetry) countTask(ctx context.Context, task *Task) {
	kind := taskKind{task.Route, task.Outcome, task.errorType(), task.Reason, task.Request}
	cached, ok := t.taskLabels.Load(kind)
	if !ok {
		cached, _ = t.taskLabels.LoadOrStore(kind, t.labelsOfTask(kind))
	}
	labels := cached.(*taskLabels)
	t.tasks.Add(ctx, 1, labels.own)
	if task.Outcome == "duplicate" {
		t.duplicates.Add(ctx, 1, labels.own)
	}
	if task.Request {
		t.serving.Record(ctx, task.Took.Seconds(), labels.own)
		return
	}
	t.consumed.Add(ctx, 1, labels.conventional)
	t.processing.Record(ctx, task.Took.Seconds(), labels.conventional)
}

func (t *Telemetry) labelsOfTask(kind taskKind) *taskLabels {
	outcome := attribute.String("semel.outcome", kind.outcome)
	return &taskLabels{
		own: labels(attribute.String("semel.consumer", t.consumer), attribute.String("semel.route", kind.route),
			outcome, attribute.String("semel.reason", string(kind.reason))),
		conventional: labels(messaging("process",
			attribute.String("messaging.consumer.group.name", t.consumer), attribute.String("messaging.destination.template", kind.route),
			outcome, attribute.String("error.type", kind.errorType))...),
	}
}

func (t *Telemetry) countSend(errorType string, took time.Duration) {
	labels := t.sendLabels
	if errorType != "" {
		labels = labelsOfSend(errorType)
	}
	t.attempted.Add(context.Background(), 1, labels)
	t.sending.Record(context.Background(), took.Seconds(), labels)
}

func labelsOfSend(errorType string) metric.MeasurementOption {
	return labels(messaging("send", attribute.String("error.type", errorType))...)
}

// labels leaves out those that are empty.
func labels(all ...attribute.KeyValue) metric.MeasurementOption {
	all = slices.DeleteFunc(all, func(a attribute.KeyValue) bool { return a.Value.AsString() == "" })
	return metric.WithAttributeSet(attribute.NewSet(all...))
}

// CountEffect counts one outside call.
func (t *Telemetry) CountEffect(ctx context.Context, name string, outcome string) {
	t.effects.Add(ctx, 1, metric.WithAttributes(attribute.String("semel.consumer", t.consumer),
		attribute.String("semel.effect.name", name), attribute.String("semel.outcome", outcome)))
}

// CountToolRequest counts one request to the MCP gateway.
func (t *Telemetry) CountToolRequest(ctx context.Context, outcome string) {
	t.toolRequests.Add(ctx, 1, metric.WithAttributes(attribute.String("semel.consumer", t.consumer), attribute.String("semel.outcome", outcome)))
}

// CountProblem counts one request that Semel has answered itself.
func (t *Telemetry) CountProblem(ctx context.Context, code string) {
	t.problems.Add(ctx, 1, metric.WithAttributes(attribute.String("semel.consumer", t.consumer), attribute.String("semel.reason", code)))
}

// CountLimitWait records how long a limit has put one call off.
func (t *Telemetry) CountLimitWait(ctx context.Context, name string, wait time.Duration, parked bool) {
	outcome := "called"
	if parked {
		outcome = "parked"
	}
	t.limited.Record(ctx, wait.Seconds(), metric.WithAttributes(attribute.String("semel.consumer", t.consumer),
		attribute.String("semel.limit.name", name), attribute.String("semel.outcome", outcome)))
}

// CountSent counts a relay's batch.
func (t *Telemetry) CountSent(ctx context.Context, sent, unverified int) {
	t.sent.Add(ctx, int64(sent))
	t.unverified.Add(ctx, int64(unverified))
}

// Observe reads the gauges at each collection, until stop.
func (t *Telemetry) Observe(read func(ctx context.Context, consumer string) ([]Level, error)) (stop func(), err error) {
	consumer := attribute.String("semel.consumer", t.consumer)
	registration, err := t.meter.RegisterCallback(func(ctx context.Context, o metric.Observer) error {
		ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
		defer cancel()
		levels, err := read(ctx, t.consumer)
		for _, l := range levels {
			switch l.Kind {
			case "task":
				// Waiting has a gauge of its own, so that no alert on parked tasks sees it.
				if l.State == string(schema.Waiting) {
					o.ObserveInt64(t.inWait, l.Count, metric.WithAttributes(consumer))
					continue
				}
				labels := metric.WithAttributes(consumer, attribute.String("semel.state", l.State), attribute.String("semel.reason", l.Reason))
				o.ObserveInt64(t.parked, l.Count, labels)
				o.ObserveFloat64(t.parkedAge, l.Oldest.Seconds(), labels)
			case "effect":
				o.ObserveInt64(t.unknown, l.Count, metric.WithAttributes(consumer))
			case "outbox":
				o.ObserveInt64(t.waiting, l.Count)
				o.ObserveFloat64(t.lag, l.Oldest.Seconds())
			}
		}
		return err
	}, t.parked, t.parkedAge, t.inWait, t.unknown, t.waiting, t.lag)
	if err != nil {
		return nil, err
	}
	return func() { _ = registration.Unregister() }, nil
}

// Level is how many rows wait in one way, and for how long the oldest has.
type Level struct {
	// Kind is "task", "effect" or "outbox".
	Kind          string
	State, Reason string
	Count         int64
	Oldest        time.Duration
}
