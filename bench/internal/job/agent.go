package job

import (
	"fmt"
	"strings"
)

// An agent's turn asks a model and then uses a tool. Both answer at once, with a few
// hundred bytes, so that what is timed is the keeping of records.

// AskModel stands for a model, and returns the arguments for a tool.
func AskModel(o Order, turn int) string {
	return fmt.Sprintf("turn %d of order %s: %s", turn, o.ID, strings.Repeat("check the stock, and ", 10))
}

// UseTool stands for a tool.
func UseTool(arguments string) string { return "done: " + arguments }
