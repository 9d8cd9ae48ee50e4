package main

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/internal/kit/pace"
)

// A burst sends more tasks at once than each of three limits lets through, and then
// one tenant's flood, with another tenant's single task and an urgent one of its own behind it.
var bursts = &scenario{
	name: "bursts", perShare: 0.2,
	tables:    `CREATE TABLE exports (position bigserial, n integer NOT NULL)`,
	newPlayer: func(r *rig) player { return burstSender{r} },
}

// quota is a limit, as the provider sees it: so many visits start in any window of time.
type quota struct {
	name    promise
	subject string
	visits  service
	most    int
	window  time.Duration
	// jitter is how much of the window a busy machine may take away.
	jitter time.Duration
	// burst is how many tasks are sent at once.
	burst int
}

var (
	perScope  = quota{"PerScope", "tasks.tenants.capped", "visits/capped", 2, visitTime, 0, 10}
	atOnce    = quota{"Limit.AtOnce", "tasks.desk.render", "visits/render", 2, visitTime, 0, 10}
	perSecond = quota{"Limit.PerSecond", "tasks.desk.model", "visits/model", 10, time.Second, 200 * time.Millisecond, 16}
	quotas    = []quota{perScope, atOnce, perSecond}
)

const (
	floodSubject = "tasks.tenants.flood"
	// urgentSuffix ends the key of a task with a higher priority.
	urgentSuffix = "-urgent"
	floodSize    = 48
	// The tasks of a burst are numbered from a multiple of this. The flood comes first, and then the single task and the urgent one.
	burstSpan = 100

	recordExport = `INSERT INTO exports (n) VALUES ($1)`
)

func registerLimited(w *consumer.Worker, provider providerClient) {
	render := effect.Effect[int, int64]{
		Name: "render", Timeout: callTimeout, Settle: settle, KeyWindow: time.Hour, // A visit can be repeated.
		Limit: effect.Limit{Name: "renders", AtOnce: atOnce.most},
		Call: func(ctx context.Context, _ string, n int) (int64, error) {
			return provider.visit(ctx, atOnce.visits, n)
		},
	}
	consumer.HandleLong(w, atOnce.subject, exporting(func(ctx context.Context, n int) (int64, error) { return render.Do(ctx, "export", n) }))

	model := effect.Limit{Name: "model", PerSecond: float64(perSecond.most)}
	consumer.HandleLong(w, perSecond.subject, exporting(func(ctx context.Context, n int) (int64, error) {
		return effect.LimitedMemo(ctx, model, "summary", func(ctx context.Context) (int64, error) { return provider.visit(ctx, perSecond.visits, n) })
	}))
}

// exporting is a handler that takes one step, and then writes its row.
func exporting(step func(ctx context.Context, n int) (int64, error)) func(context.Context, *consumer.LongTask[task]) (int64, error) {
	return func(ctx context.Context, t *consumer.LongTask[task]) (int64, error) {
		result, err := step(ctx, t.Data.N)
		if err != nil {
			return 0, err
		}
		return result, insert(ctx, t, recordExport, t.Data.N)
	}
}

// tenantsConsumer has few lanes, so that a flood has to queue for them.
func tenantsConsumer(provider providerClient) consumerSpec {
	return consumerSpec{
		name: "tenants",
		configure: func(cfg *consumer.Config) {
			cfg.Concurrency = 2
			cfg.Priority = func(m consumer.Message) int { return strings.Count(m.Get(semel.HeaderKey), urgentSuffix) }
		},
		register: func(w *consumer.Worker) {
			visit := func(ctx context.Context, n int) (int64, error) { return provider.visit(ctx, perScope.visits, n) }
			consumer.HandleLong(w, perScope.subject, exporting(visit), consumer.PerScope(perScope.most))
			consumer.Handle(w, floodSubject, func(ctx context.Context, tx pgx.Tx, t *consumer.Task[task]) (int, error) {
				pace.Sleep(ctx, visitTime)
				_, err := tx.Exec(ctx, recordExport, t.Data.N)
				return t.Data.N, err
			})
		},
	}
}

func burstLetters(burst int) (letters []letter) {
	add := func(count int, subject, scope string) {
		for range count {
			n := burst*burstSpan + len(letters)
			letters = append(letters, letter{subject, scope, fmt.Sprintf("export-%d", n), n})
		}
	}
	add(floodSize, floodSubject, "large")
	add(1, floodSubject, "small")
	add(1, floodSubject, "large")
	letters[len(letters)-1].key += urgentSuffix
	for _, q := range quotas {
		add(q.burst, q.subject, "limited")
	}
	return letters
}

type burstSender struct{ *rig }

func (s burstSender) play(ctx context.Context, n int) error { return s.send(ctx, burstLetters(n)...) }

type exportRow struct{ N, Position int }

func (s burstSender) judge(ctx context.Context, plays int, log providerLog, v *verdict) error {
	rows, err := rowsByNumber(ctx, s.rig, `SELECT n, position FROM exports`, func(r exportRow) int { return r.N })
	if err != nil {
		return err
	}
	v.judgeFloods(plays, rows)
	for _, q := range quotas {
		var starts []time.Time
		for _, visits := range log[q.visits] {
			for _, visit := range visits {
				starts = append(starts, visit.at)
			}
		}
		v.judgeQuota(q, starts)
	}
	return nil
}

// judgeFloods requires that most single and most urgent tasks got ahead of a quarter of their flood. Not all
// can, since a fault may strike the worker that has one.
func (v *verdict) judgeFloods(floods int, rows map[int][]exportRow) {
	// enoughFloods is the fewest of which faults cannot have spoilt half.
	const enoughFloods = 20
	fair, urgent := 0, 0
	for burst := range floods {
		letters, whole := burstLetters(burst), true
		for _, l := range letters {
			whole = v.committedOnce("export", l.n, len(rows[l.n])) && whole
		}
		if !whole {
			continue
		}
		gotAhead := func(late letter) bool {
			overtaken := slices.DeleteFunc(slices.Clone(letters[:floodSize]), func(l letter) bool { return rows[l.n][0].Position < rows[late.n][0].Position })
			return len(overtaken) >= floodSize/4
		}
		if gotAhead(letters[floodSize]) {
			fair++
		}
		if gotAhead(letters[floodSize+1]) {
			urgent++
		}
	}
	if floods >= enoughFloods && fair < floods/2 {
		v.add("Fair", fmt.Sprintf("a small tenant got ahead of only %d of %d floods", fair, floods))
	}
	if floods >= enoughFloods && urgent < floods/2 {
		v.add("Priority", fmt.Sprintf("an urgent task got ahead of only %d of %d floods", urgent, floods))
	}
	v.saw("Floods that a small tenant's task got ahead of", fair)
	v.saw("Floods that an urgent task got ahead of", urgent)
}

// judgeQuota lets a few visits pass their limit. A worker that is frozen or cut off
// loses its permits and its turns, and may go on with its calls all the same.
func (v *verdict) judgeQuota(q quota, starts []time.Time) {
	slices.SortFunc(starts, time.Time.Compare)
	// crowded counts the visits that began within a time of this many others.
	crowded := func(others int, within time.Duration) (count int) {
		for i := others; i < len(starts); i++ {
			if starts[i].Sub(starts[i-others]) < within {
				count++
			}
		}
		return count
	}
	excess, allowed := crowded(q.most, q.window-q.jitter), 4+len(starts)/50
	if excess > allowed {
		v.add(q.name, fmt.Sprintf("%d of %d calls passed the limit, and faults explain %d at most", excess, len(starts), allowed))
	}
	v.saw(fmt.Sprintf("Calls under `%s`", q.name), len(starts))
	// In a short run on a slow machine, the calls may never come fast enough.
	const enoughCalls = 500
	if full := crowded(q.most-1, q.window+2*q.jitter); full > 0 || len(starts) >= enoughCalls {
		v.saw(fmt.Sprintf("Calls that filled `%s`", q.name), full)
	}
	v.excused(fmt.Sprintf("Calls beyond `%s`", q.name), excess)
}
