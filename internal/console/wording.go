package console

// Wording is how the console speaks of an action.
type Wording struct {
	Verb, Past, Meaning string
	// Final marks what cannot be taken back.
	Final bool
}

// WordingOf takes an action by its name.
func WordingOf(action string) Wording {
	return map[string]Wording{
		"redrive":        {"Redrive", "redriven", "The task runs again, with fresh attempts. Effects that are done are replayed, not repeated.", false},
		"discard":        {"Discard", "discarded", "The task is given up for good. Its effects are not undone.", true},
		"abandon":        {"Abandon", "abandoned", "The task is given up for good, and its worker undoes those of its effects that have an Undo.", true},
		"resolve-done":   {"Resolve as done", "resolved as done", "You found the call at the provider. It is never made again, and the task goes on with the output below.", true},
		"resolve-absent": {"Resolve as absent", "resolved as absent", "You made sure that the provider did nothing. The call is made again once its Settle is over: if you are wrong, it happens twice.", true},
		"approve":        {"Approve", "approved", "The call is meant, though it resembles an earlier one. It is made.", true},
		"reject":         {"Reject", "rejected", "The call repeats an earlier one. It is never made, and its handler gets an error with your note.", true},
		"acknowledge":    {"Acknowledge", "acknowledged", "The call stands, and nothing is undone. You have dealt with it, so it no longer needs attention.", true},
		"signal":         {"Signal", "signalled", "The task gets this payload when it waits for the signal, now or later. A signal is given once: the first payload stands.", true},
		"send":           {"Message", "sent a message", "The task gets this payload when it reads the mailbox, after the messages that were sent before.", true},
		"cancel":         {"Cancel", "cancelled", "The task stops, with the children that it started, and a worker undoes their effects that have an Undo. A call with none stands, and then needs attention. A task that has yet to arrive will not run.", true},
		"pause":          {"Pause", "paused", "Within two seconds no such task starts, and a running one makes no new call. No attempt is spent, and other work goes on.", false},
		"resume":         {"Resume", "resumed", "Its tasks go on where they stopped, in their order.", false},
		"retry":          {"Retry", "retried", "A relay tries to send the message now.", false},
		"drop":           {"Drop", "dropped", "The message is never sent, and those behind it in its ordering key go on.", true},
		"republish":      {"Republish", "republished", "A message that the broker has lost is sent again. One that it still has is skipped.", false},
	}[action]
}
