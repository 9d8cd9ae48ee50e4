package admin

import (
	"github.com/semel/semel/internal/schema"
)

var remedies = []struct {
	reason schema.Reason
	remedy string
}{
	{schema.ReasonFailed, "The handler returned an error. Fix its cause, then redrive."},
	{schema.ReasonPanic, "The handler panicked. Deploy a fix, then redrive."},
	{schema.ReasonPermanent, "The handler said that no retry can help. Discard or abandon the task, or fix the cause and redrive."},
	{schema.ReasonCrashed, "The process died each time it ran this task. Deploy a fix and redrive, or discard it."},
	{schema.ReasonNoKey, "The message has no key. Have the producer send it with one, then discard this copy."},
	{schema.ReasonInvalidKey, "The key, scope or hop is not valid. Have the producer send a valid one, then discard this copy."},
	{schema.ReasonNoOrderingKey, "Config.OrderingKey failed for it. Deploy a fix and redrive, which puts it last for its ordering key, or discard it."},
	{schema.ReasonUndecodable, "The payload does not fit the handler's type. Fix the handler and redrive, or discard it."},
	{schema.ReasonBadExpiry, "Its Semel-Expires is not a time in RFC 3339. Fix the producer. Redrive to run this task with no expiry, or discard it."},
	{schema.ReasonBadMessage, "The handler emitted a message that cannot be published. Deploy a fix, then redrive."},
	{schema.ReasonNoHandler, "No handler takes this subject. Deploy one and redrive, or discard the task."},
	{schema.ReasonConflict, "The key was first used for other content. If this is meant too, send it under a new key. Then discard this copy."},
	{schema.ReasonSnoozed, "The handler asked to run later. Wait, or redrive to run it now."},
	{schema.ReasonInterrupted, "An outage, a shutdown, contention or a redrive put it back. It runs again by itself."},
	{schema.ReasonWaiting, "It waits for a signal, a child or a time, and goes on by itself. Answer its signal, or cancel it."},
	{schema.ReasonWoken, "Its wait has ended, and a worker is about to run it. Check that one is running."},
	{schema.ReasonDiscarding, "A worker is about to run OnEnd and discard it. If the hook keeps failing, discard it again to end it without."},
	{schema.ReasonAbandoning, "A worker is about to undo its effects. Check that one is running."},
	{schema.ReasonTooOld, "It may have run before: it is older than purged keys, or another consumer took it before this one had the handler. Discard it if it has, and redrive it if not."},
	{schema.ReasonUnclassified, "A call outside the ledger ended in doubt. Find out if it happened: redrive if repeating it is safe, else discard."},
	{schema.ReasonTxEnded, "The handler ended its own transaction. Discard the task if its write is there. If not, fix the handler and redrive."},
	{schema.ReasonDeadHook, "The OnDead hook failed. Fix the hook, then redrive."},
	{schema.ReasonEffectUnknown, "A call may or may not have happened. Look up its reference at the provider, then resolve the effect as done or absent."},
	{schema.ReasonEffectPartial, "A call was half done. Finish or reverse it at the provider, then resolve the effect as done or absent."},
	{schema.ReasonEffectPaused, "The effect is paused. If an operator did that, resume it. If its breaker did, check on the provider: calls go on when a trial succeeds."},
	{schema.ReasonPaused, "An operator has paused its consumer, scope or subject. It goes on when that is resumed."},
	{schema.ReasonLookAlike, "A call resembles a recent one under another key or label. Approve it if it is meant, and reject it if it is a repeat."},
	{schema.ReasonLimited, "A limit has no room for its next call. It runs again by itself; raise the limit if the wait keeps growing."},
	{schema.ReasonSharedCall, "The task of another consumer has made a call with the same key, effect and label. If both must call, give this effect another name, deploy and redrive. If one call is enough, discard."},
	{schema.ReasonMisread, "A stored value cannot be read. If a field was renamed, give it its old JSON name, deploy and redrive. If a call's output was refused, resolve the call with another, and the task goes on."},
	{schema.ReasonUnreachedCall, "A run left the path of an earlier one, whose calls stand. Deploy the old path and redrive, redrive from the step that the error names, or abandon the task."},
	{schema.ReasonUndoFailed, "An undo was rejected, or is not declared. Undo it by hand and resolve it as done, or resolve it as absent to try again."},
	{schema.ReasonNoUndo, "Its task was cancelled, and the call has no Undo, so it stands. Reverse it by hand if that is wanted, then acknowledge it."},
	{schema.ReasonNoStream, "No stream takes this subject. Create one and retry, or drop the message."},
	{schema.ReasonTooLarge, "The message is over the stream's or the server's size limit. Raise the limit and retry, or drop it."},
	{schema.ReasonRefused, "The broker refused the message, perhaps because the stream is full. Fix what the error names, then retry."},
	{schema.ReasonNoAnswer, "The broker did not answer. Check its health and the relay's permissions, then retry."},
	{schema.ReasonNoListener, "Its stream would drop it, since no consumer takes its subject. Start that consumer and retry, or drop the message."},
}

// Reasons lists why a task can be parked or a message stuck.
func Reasons() []string {
	reasons := make([]string, len(remedies))
	for i, r := range remedies {
		reasons[i] = string(r.reason)
	}
	return reasons
}

// Remedy says in one line what to do about a reason. It is empty for one that
// this release does not know.
func Remedy(reason string) string {
	if reason == reasonCycle {
		return cycleRemedy
	}
	for _, r := range remedies {
		if string(r.reason) == reason {
			return r.remedy
		}
	}
	return ""
}
