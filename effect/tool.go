package effect

import (
	"context"
	"encoding/json"
	"fmt"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/canon"
	"github.com/semel/semel/internal/journal"
)

// Tool is [Effect.Do] with no label, for a loop whose model makes up its own calls. A
// rerun finds the call by its arguments, and by how many equal calls came before it.
// So a model that asks for the same thing twice gets it twice, unless the effect has a
// [LookAlike]. After a failure, the same arguments are another try of that call.
func Tool[In, Out any](ctx context.Context, tool Effect[In, Out], arguments In) (out Out, err error) {
	run, err := journal.Enter(ctx)
	if err != nil {
		return out, err
	}
	encoded, err := json.Marshal(arguments)
	if err != nil {
		return out, semel.Permanent(fmt.Errorf("semel: input of effect %s: %w", tool.Name, err))
	}
	fingerprint, _ := canon.Fingerprint("", encoded, tool.Fields...) // Too deep a value counts byte for byte.
	label, giveBack := run.ToolLabel(ctx, tool.Name, fingerprint)
	if out, err = tool.Do(ctx, label, arguments); err != nil {
		giveBack()
	}
	return out, err
}
