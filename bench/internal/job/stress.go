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
