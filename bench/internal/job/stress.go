package job

// The subjects of the loads that only Semel is put under.
const (
	StressSubject    = "tasks.stress.run"
	UnhandledSubject = "tasks.stress.unhandled"
)

// Stress is a task that costs what it says.
type Stress struct {
	// Failures is how many of its first attempts fail.
	Failures int
	// ResultBytes is the size of its result.
	ResultBytes int
	// Emits is how many messages it sends, of EmitBytes each.
	Emits, EmitBytes int
}

// The tasks of the loads on waits.
const (
	// WaitSubject waits for the signal SignalName, whose payload is the time of its
	// sending. Its result is how long that took to come.
	WaitSubject = "tasks.stress.wait"
	SignalName  = "go"
	// SignalSubject sends that signal to the key in its payload. SignalInTxSubject
	// does so in its own transaction.
	SignalSubject     = "tasks.stress.signal"
	SignalInTxSubject = "tasks.stress.signal-in-tx"
	// ParentSubject starts as many children as its payload says. Its result is how
	// often it was run.
	ParentSubject = "tasks.stress.parent"
)
