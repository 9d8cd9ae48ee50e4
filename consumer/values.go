package consumer

import (
	"context"
	"fmt"
	"reflect"

	"github.com/semel/semel/internal/canon"
	"github.com/semel/semel/internal/task"
)

// encode writes a result or a payload, and reports what JSON would lose of it.
// What another codec keeps is that codec's affair.
func encode(ctx context.Context, run *task.Run, codec Codec, what string, value any) ([]byte, error) {
	if _, isJSON := codec.(canon.Codec); isJSON {
		return run.Engine.Ledger.Marshal(ctx, what, value)
	}
	return codec.Marshal(value)
}

// checkPayloadType reports a handler that could not see its payload, or whose
// Fields name a member that neither its type nor this payload has.
func checkPayloadType(ctx context.Context, run *task.Run, s *settings, t reflect.Type) error {
	if !s.json {
		return nil
	}
	if loss := canon.AlwaysLost(t); loss != nil {
		return run.Engine.Ledger.ReportLoss(ctx, "the payload", loss)
	}
	for _, path := range s.fields {
		if !canon.CanHave(t, path) && !canon.Has(run.Message.Payload, path) && t != reflect.TypeFor[[]byte]() {
			return run.Engine.Ledger.Report(ctx, "fields of "+t.String(), fmt.Errorf(
				"consumer.Fields lists %q, but neither %s nor the payload has such a JSON member, so it tells no tasks apart", path, t))
		}
	}
	return nil
}
