//go:build deployment

package release_test

// resolveAsDone gives the call the output "found".
func (r record) resolveAsDone() { r.operate(`resolve --done --yes --key KEY --output "found"`) }

// afterALoss is a task from before Postgres lost commits, which may so have made its call
// already. It must be the first kind, since that holds for every task from before the loss.
var afterALoss = kind{
	key: "after-a-loss", since: 2,
	before: func(r record) {
		r.worker("restored")
		r.submitTo("restored.long", "fail call:charge")
		r.awaitStored(parked("retrying", "failed"))
		r.awaitStored(`beats WHERE consumer = 'restored' AND mirrored`)
		r.stopWorker("restored")
		r.Exec(`DELETE FROM semel.beats WHERE consumer = 'restored'`)
		r.worker("restored")
		r.awaitStored(`losses`)
		r.operate("redrive --yes --key KEY") // Its root is listed when it runs.
		r.awaitStored(`old_roots WHERE key = 'KEY'`)
		r.stopWorker("restored")
	},
	stored: []string{`losses WHERE consumer = 'restored' AND recovered_at IS NULL`, `pending WHERE key = 'KEY'`},
	after: func(r record) {
		r.awaitParked("held", "effect_unknown")
		r.resolveAsDone()
	},
	want: done("KEY found"),
}

var effectKinds = []kind{
	{
		key: "unknown", script: "call:lost",
		stored: []string{parked("held", "effect_unknown"), `effects WHERE key = 'KEY' AND state = 'unknown'`},
		after: func(r record) {
			r.awaitParked("held", "effect_unknown")
			r.resolveAsDone()
		},
		want: done("KEY found", "call lost KEY"),
	},
	{
		key: "resolved", script: "call:lost",
		before:  func(r record) { r.awaitStored(parked("held", "effect_unknown")) },
		stopped: record.resolveAsDone,
		stored:  []string{`effects WHERE key = 'KEY' AND state = 'done'`, `pending WHERE key = 'KEY'`},
		want:    done("KEY found", "call lost KEY"),
	},
	{
		key: "calling",
		stopped: func(r record) {
			r.worker("killed-calling")
			r.submitTo("killed-calling.long", "call:slow")
			r.awaitFact("call slow KEY")
			r.killWorker("killed-calling")
		},
		stored: []string{`effects WHERE key = 'KEY' AND state = 'calling'`},
		after: func(r record) {
			r.awaitParked("held", "effect_unknown")
			r.resolveAsDone()
		},
		want: done("KEY found", "call slow KEY"),
	},
	{
		key: "paused",
		before: func(r record) {
			r.as("KEY-first").submit("pausing:lost")
			r.as("KEY-first").awaitStored(parked("held", "effect_unknown"))
		},
		stopped: func(r record) { r.submit("pausing:charge") },
		stored:  []string{`pauses WHERE name = 'pausing' AND until IS NOT NULL`},
		hasten:  []string{`UPDATE semel.pauses SET until = $1 WHERE name = 'pausing'`},
		after: func(r record) {
			r.awaitFact("row KEY charge#1")
			r.as("KEY-first").resolveAsDone()
		},
		want:    append(done("KEY-first found", "call lost KEY-first"), done("KEY charge#1", "call charge KEY")...),
		finally: record.wantRowNotEarly,
	},
	{
		key: "look-alike",
		before: func(r record) {
			r.as("KEY-first").submit("guarded:pay")
			r.as("KEY-first").awaitStored(finished)
			r.submit("guarded:pay")
		},
		stored: []string{parked("held", "look_alike"), `effects WHERE key = 'KEY' AND resembles IS NOT NULL`},
		after: func(r record) {
			r.awaitParked("held", "look_alike")
			r.operate("approve --yes --key KEY")
		},
		want: append(done("KEY-first pay#1", "call pay KEY-first"), done("KEY pay#1", "call pay KEY")...),
	},
	{
		key: "guard", script: "guarded:refund",
		stored: []string{finished, `effects WHERE key = 'KEY' AND guard_until > now()`},
		after: func(r record) {
			later := r.as("KEY-later")
			later.submit("guarded:refund")
			later.awaitParked("held", "look_alike")
			later.operate("approve --yes --key KEY")
		},
		want: append(done("KEY refund#1", "call refund KEY"), done("KEY-later refund#1", "call refund KEY-later")...),
	},
	{
		key: "fell-back", since: 2, script: "fallback signal:go",
		stored: []string{waiting, `effects WHERE key = 'KEY' AND state = 'failed'`},
		after:  func(r record) { r.signal("delivered") },
		want:   done("KEY second#1 yes", "call second KEY"),
	},
	{
		key: "half-failed", script: "both",
		stored: []string{parked("retrying", "failed"), `effects WHERE key = 'KEY' AND state = 'done'`},
		want:   done("KEY first#1 second#1", "call first KEY", "call second KEY"),
	},
	{
		key: "borrowed", script: "borrow:KEY-other fail",
		stored: []string{parked("retrying", "failed"), `effects WHERE key = 'KEY-other'`, `memos WHERE key = 'KEY-other'`},
		want:   done("KEY charge#1", "call memo KEY-other", "call charge KEY-other"),
	},
	{
		key: "borrowed-and-undone", since: 2, script: "borrow:KEY-other die",
		stored: []string{parked("dead", "permanent"), `effect_callers JOIN semel.pending ON id = task WHERE key = 'KEY'`},
		after:  func(r record) { r.operate("abandon --yes --key KEY") },
		want:   []string{"call memo KEY-other", "call charge KEY-other", "call undo KEY-other"},
	},
	{
		key: "limited", since: 2, script: "limited",
		stored: []string{finished, `limits WHERE name = 'hourly' AND next_at > now()`},
		after: func(r record) {
			later := r.as("KEY-later")
			later.submit("limited")
			later.awaitParked("retrying", "limited")
			later.operate("discard --yes --key KEY")
		},
		want: done("KEY limited#1", "call limited KEY", "discarded KEY-later"),
	},
	{
		key: "permit", since: 2,
		stopped: func(r record) {
			r.worker("killed-permit")
			r.submitTo("killed-permit.long", "permit")
			r.awaitStored(`permits`)
			r.killWorker("killed-permit")
		},
		stored: []string{`permits WHERE name = 'alone'`},
		want:   done("KEY"),
	},
	{
		key:    "ledger",
		before: func(r record) { r.wantIn(r.door("ledger/charge"), "200 charge#1") },
		stored: []string{`effects WHERE key = 'KEY' AND consumer = 'ledger' AND state = 'done'`},
		after:  func(r record) { r.wantIn(r.door("ledger/charge"), "200 charge#1") },
		want:   []string{"call charge KEY"},
	},
	{
		key:    "ledger-unknown",
		before: func(r record) { r.wantIn(r.door("ledger/lost"), "unknown") },
		stored: []string{`effects WHERE key = 'KEY' AND consumer = 'ledger' AND state = 'unknown'`},
		after: func(r record) {
			r.wantIn(r.door("ledger/lost"), "unknown")
			r.resolveAsDone()
			r.wantIn(r.door("ledger/lost"), "200 found")
		},
		want: []string{"call lost KEY"},
	},
}
