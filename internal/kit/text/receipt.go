package text

// ReceiptMeaning explains to an operator the receipt of a "signal", a "send" or a "cancel".
func ReceiptMeaning(sent, receipt string, handedOn, committed, waitOpen bool) string {
	meaning := receiptMeaning(sent, receipt)
	if receipt == "stored" && (handedOn || committed) {
		meaning = "What has yet to start under this key will not run."
	}
	if handedOn {
		meaning += " A task had committed and handed the key on, and its own work stands."
	}
	if committed {
		meaning += " One of the key's consumers had already committed it, and that work stands."
	}
	if waitOpen {
		meaning += " Another wait is open for this signal, and takes only one that is sent with a new id."
	}
	return meaning
}

func receiptMeaning(sent, receipt string) string {
	return map[[2]string]string{
		{"signal", "stored"}:    "Nothing waits for it yet. The task gets it when it does.",
		{"signal", "delivered"}: "The task was waiting for it, and goes on.",
		{"signal", "duplicate"}: "It was sent before, with the same payload. Nothing was changed.",
		{"signal", "conflict"}:  "It was sent before, with another payload. The first one stands.",
		{"signal", "late"}:      "The wait had timed out, or the task had ended. The task never sees it.",
		{"send", "stored"}:      "It is in the mailbox. The task gets it when it reads that far.",
		{"send", "delivered"}:   "The task was waiting for it, and goes on.",
		{"send", "duplicate"}:   "A message with this id and payload was sent before. Nothing was changed.",
		{"send", "conflict"}:    "A message with this id was sent before, with another payload. The first one stands.",
		{"send", "late"}:        "The task had ended, and never sees it.",
		{"cancel", "stored"}:    "No task with this key has started. If one is queued or arrives, it will not run.",
		{"cancel", "delivered"}: "The task stops, with the children that it started, and a worker undoes its effects that have an Undo. A call with none stands, and needs attention.",
		{"cancel", "duplicate"}: "It was cancelled before. Nothing was changed.",
		{"cancel", "late"}:      "The task had ended. Nothing was changed.",
	}[[2]string{sent, receipt}]
}
