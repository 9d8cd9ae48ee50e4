package schema

// State is where an unfinished task stands.
type State string

// The states of a row in pending.
const (
	Queued   State = "queued"   // acked, and yet to claim its key
	Running  State = "running"  // under a lease
	Retrying State = "retrying" // due at a set time
	Waiting  State = "waiting"  // until one of its waits can end
	Held     State = "held"     // waits for a person to decide
	Dead     State = "dead"     // failed for good, unless redriven
	Conflict State = "conflict" // its key belongs to other content
)

// Reason is why a task is parked or a message is stuck.
type Reason string

// The reasons for parking. docs/operations.md gives the remedy for each.
const (
	ReasonFailed        Reason = "failed"          // retrying; dead when attempts run out
	ReasonPanic         Reason = "panic"           // likewise
	ReasonPermanent     Reason = "permanent"       // dead
	ReasonCrashed       Reason = "crashed"         // dead: it kept killing its process
	ReasonNoKey         Reason = "no_key"          // dead, set aside
	ReasonInvalidKey    Reason = "invalid_key"     // dead, set aside
	ReasonNoOrderingKey Reason = "no_ordering_key" // dead, set aside
	ReasonUndecodable   Reason = "undecodable"     // dead
	ReasonBadExpiry     Reason = "bad_expiry"      // dead: its Semel-Expires is no time
	ReasonBadMessage    Reason = "bad_message"     // dead: it emitted what cannot be published
	ReasonNoHandler     Reason = "no_handler"      // retrying; dead after the grace period
	ReasonConflict      Reason = "conflict"        // conflict, set aside
	ReasonSnoozed       Reason = "snoozed"         // retrying
	ReasonWaiting       Reason = "waiting"         // waiting; retrying while a signal's sender has not committed
	ReasonWoken         Reason = "woken"           // retrying: one of its waits can end
	ReasonDiscarding    Reason = "discarding"      // retrying: a worker is about to end it, with its OnEnd hook
	ReasonInterrupted   Reason = "interrupted"     // retrying: an outage, a shutdown or contention
	ReasonAbandoning    Reason = "abandoning"      // retrying: its effects are about to be undone
	ReasonTooOld        Reason = "too_old"         // held: older than the watermark
	ReasonUnclassified  Reason = "unclassified"    // held: an unknown outcome outside the ledger
	ReasonTxEnded       Reason = "tx_ended"        // held: the handler ended its own transaction
	ReasonDeadHook      Reason = "dead_hook"       // held: the OnDead hook failed
	ReasonEffectUnknown Reason = "effect_unknown"  // retrying while it can be settled; else held
	ReasonEffectPartial Reason = "effect_partial"  // held: half done, with no Cleanup
	ReasonEffectPaused  Reason = "effect_paused"   // retrying
	ReasonLookAlike     Reason = "look_alike"      // held
	ReasonUndoFailed    Reason = "undo_failed"     // held: an undo was rejected, or is not declared
	ReasonSharedCall    Reason = "shared_call"     // held: the task of another consumer has made a call with the same key, effect and label
	ReasonMisread       Reason = "misread"         // held: a stored value has a member that was renamed, or an output is of no use
	ReasonUnreachedCall Reason = "unreached_call"  // held: a run has left the path of an earlier one
	ReasonPaused        Reason = "paused"          // retrying: an operator has paused its consumer, scope or subject
	ReasonLimited       Reason = "limited"         // retrying: a limit has no room for its next call
)

// ReasonNoUndo is why a call that is done needs attention: its task was cancelled, and it stands.
const ReasonNoUndo Reason = "no_undo"

// The reasons why an outgoing message is stuck. The relay keeps trying.
const (
	ReasonNoStream   Reason = "no_stream"
	ReasonTooLarge   Reason = "too_large"
	ReasonRefused    Reason = "refused"
	ReasonNoAnswer   Reason = "no_answer"
	ReasonNoListener Reason = "no_listener"
)

// Ending is how a key was finished, as keys.outcome has it.
type Ending string

// The endings. A key with none is unfinished, and has a row in pending.
const (
	Done      Ending = "done"
	Abandoned Ending = "abandoned"
	Discarded Ending = "discarded"
	Expired   Ending = "expired"
)
