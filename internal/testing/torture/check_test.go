package main

import (
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/testing/meddle"
	"github.com/semel/semel/tasks"
)

// damage spoils a sound trace, and names the one promise that the checker must then find broken.
type damage[Trace any] struct {
	do     func(*Trace)
	breaks promise
}

func tryDamage[Trace any](t *testing.T, sound func() Trace, judge func(*verdict, Trace), cases map[string]damage[Trace]) {
	t.Helper()
	cases["none"] = damage[Trace]{do: func(*Trace) {}}
	for name, c := range cases {
		trace := sound()
		c.do(&trace)
		var v verdict
		judge(&v, trace)
		want := slices.DeleteFunc([]promise{c.breaks}, func(p promise) bool { return p == "" })
		if got := slices.Collect(maps.Keys(v.violations)); !slices.Equal(got, want) {
			t.Errorf("%s: the checker says %q, want a violation of %q", name, v.violations, want)
		}
	}
}

func paid(cents, id int64) entry { return entry{request: request{Cents: cents}, id: id} }

func TestTheCheckerSeesEachKindOfDamageToATask(t *testing.T) {
	now := time.Now()
	sound := func() evidence {
		e := evidence{
			tallies: make([]tally, 1), arrivals: map[string][]arrival{}, holdUps: []span{{now, now.Add(time.Second)}},
			trips: map[int][]booking{0: {{Charge: 1, Cents: 5}}}, notices: map[int][]booking{0: {{Charge: 1, Mail: 2}}},
			handoffs: map[int][]message{0: {{key: "task-0"}}},
			log:      providerLog{charges: {0: {paid(5, 1)}}, mails: {0: {paid(5, 2)}}, refunds: {}},
		}
		e.addRow(0, 9, 1)
		e.addEvent(message{event: event{Nonce: 9}, fenced: true})
		return e
	}
	again := func(subject string, after time.Duration, fenced bool) func(*evidence) {
		return func(e *evidence) {
			e.addEvent(message{event: event{Nonce: 9}, subject: subject, stored: now.Add(after), fenced: fenced})
		}
	}
	// Tasks 1 and 2 have one account, and task 5 another.
	order := func(posted []int, events ...int) func(*evidence) {
		stream := func(numbers ...int) (messages []arrival) {
			for _, n := range numbers {
				messages = append(messages, arrival{n, now})
			}
			return messages
		}
		return func(e *evidence) {
			e.order, e.arrivals[postedSubject] = sequences{sent: stream(2, 5, 1, 2), posted: posted}, stream(events...)
		}
	}
	judge := func(v *verdict, e evidence) { v.judgeTasks(workload{planned: 100, share: 100}, &e) }
	tryDamage(t, sound, judge, map[string]damage[evidence]{
		"copy at a thaw":       {again(briefSubject, time.Millisecond, false), ""},
		"copy at no thaw":      {again(briefSubject, time.Minute, false), g3},
		"copy in the window":   {again(usualSubject, time.Millisecond, false), g3},
		"copy through a fence": {again(fencedSubject, time.Millisecond, true), g3},
		"copy round a fence":   {again(fencedSubject, time.Millisecond, false), g3},
		"lost row":             {func(e *evidence) { e.tallies[0] = tally{} }, g2},
		"second row":           {func(e *evidence) { e.addRow(0, 8, 1) }, g1},
		"unsent task":          {func(e *evidence) { e.addRow(1, 8, 1) }, g1},
		"lost event":           {func(e *evidence) { e.tallies[0].events = 0 }, g3},
		"uncommitted event":    {func(e *evidence) { e.tallies[0].eventNonce++ }, g3},
		"second charge":        {func(e *evidence) { e.log[charges][0] = append(e.log[charges][0], paid(5, 3)) }, g4},
		"second mail":          {func(e *evidence) { e.log[mails][0] = append(e.log[mails][0], paid(5, 3)) }, g4},
		"needless refund":      {func(e *evidence) { e.log[refunds][0] = []entry{paid(1, 3)} }, "Undo"},
		"changed plan":         {func(e *evidence) { e.trips[0][0].Cents++ }, g8},
		"lost key":             {func(e *evidence) { e.handoffs[0][0].key = "new" }, g3},
		"lost notice":          {func(e *evidence) { e.notices = nil }, g2},
		"kept order":           {order([]int{5, 2, 1}, 2, 1, 5), ""},
		"rows out of order":    {order([]int{5, 1, 2}, 1, 2, 5), g7},
		"events out of order":  {order([]int{5, 2, 1}, 1, 2, 5), g7},
	})
}

func TestTheCheckerSeesAnUndoGoWrong(t *testing.T) {
	sound := func() []entry { return []entry{paid(2, 3), paid(1, 4)} }
	judge := func(v *verdict, refunded []entry) {
		v.judgeRefunds("task", 0, true, []entry{paid(5, 1), paid(5, 2)}, refunded)
	}
	tryDamage(t, sound, judge, map[string]damage[[]entry]{
		"oldest first": {func(r *[]entry) { slices.Reverse(*r) }, "Undo"},
		"one left out": {func(r *[]entry) { *r = (*r)[:1] }, "Undo"},
		"one twice":    {func(r *[]entry) { *r = append(*r, paid(2, 5)) }, g4},
	})
}

func TestTheCheckerSeesATwistGoWrong(t *testing.T) {
	type trace struct {
		twist twist
		tally
		gap time.Duration
	}
	judge := func(v *verdict, got trace) {
		var visits []entry
		for i := range snoozeCount + 1 {
			visits = append(visits, entry{at: time.Time{}.Add(time.Duration(i) * (visitTime + got.gap))})
		}
		v.judgeTwist(job{task: task{Twist: got.twist}, mode: each}, got.tally, providerLog{snoozeVisits: {0: visits}})
	}
	tryDamage(t, func() trace { return trace{snoozes, tally{attempt: 1}, snoozeTime} }, judge, map[string]damage[trace]{
		"no snooze":             {func(c *trace) { c.gap = time.Millisecond }, "Snooze"},
		"snoozes cost attempts": {func(c *trace) { c.attempt += snoozeCount }, "Snooze"},
		"no delay":              {func(c *trace) { c.twist, c.early = delays, true }, "Delay"},
		"a failure committed":   {func(c *trace) { c.twist = stumbles }, g1},
	})
}

func TestTheCheckerSeesEachKindOfDamageToAClaim(t *testing.T) {
	plan := meddle.Plan{Signal: meddle.InWait, Cancel: meddle.AtStart, Verdict: meddle.Verdict{Approved: true}}
	sound := func() claimTrace {
		return claimTrace{
			Outcomes: []string{"approved"}, Endings: []string{"done"}, Seen: []int64{1, 2}, Reviewers: []string{"amount", "policy"}, Nonces: []int64{1, 2},
			asked: 1, charged: []entry{paid(0, 1)}, told: meddle.Told{Signal: tasks.Delivered, Cancel: tasks.Late},
		}
	}
	cancelled := func(receipt tasks.Status) func(*claimTrace) {
		return func(c *claimTrace) { c.told.Cancel, c.Outcomes, c.Endings = receipt, nil, []string{"cancelled"} }
	}
	tryDamage(t, sound, func(v *verdict, c claimTrace) { v.judgeClaim(0, plan, c) }, map[string]damage[claimTrace]{
		"no outcome":        {func(c *claimTrace) { c.Outcomes = nil }, g6},
		"two outcomes":      {func(c *claimTrace) { c.Outcomes = append(c.Outcomes, "approved") }, g1},
		"no ending":         {func(c *claimTrace) { c.Endings = nil }, "OnEnd"},
		"two endings":       {func(c *claimTrace) { c.Endings = append(c.Endings, "cancelled") }, "OnEnd"},
		"lost signal":       {func(c *claimTrace) { c.Outcomes[0] = "expired" }, g6},
		"late signal used":  {func(c *claimTrace) { c.told.Signal = tasks.Late }, g6},
		"lost cancel":       {func(c *claimTrace) { c.told.Cancel = tasks.Delivered }, g6},
		"ran though stored": {cancelled(tasks.Stored), g6},
		"advance kept":      {cancelled(tasks.Delivered), "Undo"},
		"second advance":    {func(c *claimTrace) { c.charged = append(c.charged, paid(0, 2)) }, g4},
		"second child":      {func(c *claimTrace) { c.Reviewers = append(c.Reviewers, "policy") }, g1},
		"lost child":        {func(c *claimTrace) { c.Reviewers = c.Reviewers[1:] }, g6},
		"second question":   {func(c *claimTrace) { c.asked++ }, g3},
		"wrong result":      {func(c *claimTrace) { c.Seen[0]++ }, g6},
		"wrong receipt":     {func(c *claimTrace) { c.told.Signal = tasks.Stored }, g6},
	})
}

func TestAFeatureThatNeverFiredFailsTheRun(t *testing.T) {
	var v verdict
	v.saw("Events", 3)
	v.excused("Late copies", 0)
	if err := v.err(); err != nil {
		t.Fatal(err)
	}
	v.saw("Handoffs", 0)
	if err := v.err(); err == nil || !strings.Contains(err.Error(), "none of these: Handoffs") {
		t.Fatalf("the verdict is %v", err)
	}
}

func TestTheCheckerSeesEachKindOfDamageToAReminder(t *testing.T) {
	sound := func() reminderTrace {
		return reminderTrace{meddle.AtDeadline, tasks.Stored, []reminderRow{{Winner: timerWon, Took: time.Minute}}, []int64{timerWon}}
	}
	tryDamage(t, sound, func(v *verdict, got reminderTrace) { v.judgeReminder(0, got) }, map[string]damage[reminderTrace]{
		"another winner":    {func(r *reminderTrace) { r.announced[0] = signalWon }, g6},
		"lost signal":       {func(r *reminderTrace) { r.receipt = tasks.Delivered }, g6},
		"lost early signal": {func(r *reminderTrace) { r.moment = meddle.BeforeTask }, g6},
		"short sleep":       {func(r *reminderTrace) { r.rows[0].Took = reminderTimer }, g6},
		"announced twice":   {func(r *reminderTrace) { r.announced = append(r.announced, timerWon) }, g3},
	})
}

func TestTheCheckerSeesEachKindOfDamageToATicket(t *testing.T) {
	type trace struct {
		rows  []ticketRow
		fares int
	}
	now := time.Now()
	sound := func() trace { return trace{[]ticketRow{{RanAt: now}, {StoredAt: now.Add(ticketRetention)}}, 2} }
	tryDamage(t, sound, func(v *verdict, got trace) { v.judgeTicket(0, got.rows, got.fares) }, map[string]damage[trace]{
		"key purged early":    {func(c *trace) { c.rows[1].StoredAt = now.Add(ticketRetention / 2) }, g1},
		"effect purged early": {func(c *trace) { c.rows = c.rows[:1] }, g4},
		"never ran":           {func(c *trace) { c.rows = nil }, g2},
	})
}

func TestTheCheckerSeesEachKindOfDamageToAQuote(t *testing.T) {
	type trace struct {
		n    int
		rows []quoteRow
		exchange
	}
	sound := func() trace {
		return trace{0, []quoteRow{{Nonce: 7, Serial: "1152921504606846977"}}, exchange{answer{value: 7}, answer{value: 7}, answer{err: semel.ErrConflict}}}
	}
	tryDamage(t, sound, func(v *verdict, got trace) { v.judgeQuote(got.n, got.rows, got.exchange) }, map[string]damage[trace]{
		"another result":     {func(c *trace) { c.again.value++ }, g5},
		"conflict swallowed": {func(c *trace) { c.reused = c.first }, g5},
		"rounded number":     {func(c *trace) { c.rows[0].Serial = "1.152921504606847e+18" }, g8},
		"loss not refused":   {func(c *trace) { c.n = 1 }, g8},
		"loss not named":     {func(c *trace) { c.n, c.rows = 1, nil }, g8},
	})
}

func TestTheCheckerSeesAnErasureGoWrong(t *testing.T) {
	type trace struct {
		rows  []nonceRow
		after answer
	}
	sound := func() trace { return trace{[]nonceRow{{Nonce: 7}}, answer{err: semel.ErrErased}} }
	tryDamage(t, sound, func(v *verdict, got trace) { v.judgeProfile(0, got.rows, answer{value: 7}, got.after) }, map[string]damage[trace]{
		"result kept": {func(c *trace) { c.after = answer{value: 7} }, "Erasure"},
		"key erased":  {func(c *trace) { c.rows = append(c.rows, nonceRow{Nonce: 8}) }, g1},
	})
}

func TestTheCheckerSeesALookAlikeGoThrough(t *testing.T) {
	type trace struct {
		n    int
		held time.Time
	}
	now := time.Now()
	judge := func(v *verdict, got trace) { v.judgePayout(got.n, 2, []entry{{}, {at: now}}, got.held) }
	tryDamage(t, func() trace { return trace{0, now.Add(-time.Second)} }, judge, map[string]damage[trace]{
		"never held":           {func(c *trace) { c.held = time.Time{} }, "LookAlike"},
		"paid before approval": {func(c *trace) { c.held = now.Add(time.Second) }, "LookAlike"},
		"paid though rejected": {func(c *trace) { c.n = 1 }, g4},
	})
}

func TestTheCheckerSeesALimitPassed(t *testing.T) {
	for _, q := range quotas {
		judge := func(v *verdict, gap time.Duration) {
			var starts []time.Time
			for i := range 4 * q.burst {
				starts = append(starts, time.Time{}.Add(time.Duration(i)*gap))
			}
			v.judgeQuota(q, starts)
		}
		tryDamage(t, func() time.Duration { return q.window / time.Duration(q.most) }, judge, map[string]damage[time.Duration]{
			"twice as many": {func(gap *time.Duration) { *gap /= 2 }, q.name},
		})
	}
}

func TestTheCheckerSeesASmallTenantOrAnUrgentTaskWait(t *testing.T) {
	judge := func(v *verdict, places [2]int) {
		rows := map[int][]exportRow{}
		for burst := range 20 {
			for _, l := range burstLetters(burst) {
				rows[l.n] = []exportRow{{Position: l.n}}
			}
			for i, place := range places {
				rows[burst*burstSpan+floodSize+i][0].Position = burst*burstSpan + place
			}
		}
		v.judgeFloods(20, rows)
	}
	tryDamage(t, func() [2]int { return [2]int{floodSize / 2, 1} }, judge, map[string]damage[[2]int]{
		"the small tenant is last": {func(places *[2]int) { places[0] = floodSize }, "Fair"},
		"the urgent task is last":  {func(places *[2]int) { places[1] = floodSize }, "Priority"},
	})
}
