package consumer

import (
	"fmt"
	"reflect"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/canon"
	"github.com/semel/semel/internal/task"
)

// fingerprinter returns the fingerprint of a handler's payloads. One that its codec
// cannot put in canonical form counts as it was sent.
func fingerprinter[In any](w *Worker, s *settings) func(subject string, payload []byte) ([]byte, error) {
	codec, hasForm := s.codec.(CanonicalCodec)
	return func(subject string, payload []byte) ([]byte, error) {
		if !hasForm {
			return canon.Fingerprint(subject, payload, s.fields...)
		}
		var form []byte
		err := w.engine.Contain(func() (err error) {
			var data In
			if err := codec.Unmarshal(payload, &data); err != nil {
				return err
			}
			form, err = codec.Canonical(data)
			return err
		})
		if err != nil {
			form = payload
		}
		return canon.Fingerprint(subject, form, s.fields...)
	}
}

// checkFields refuses Fields that name a member which neither the handler's type nor
// this payload has. A task that is under way has its key already, and may finish.
func checkFields(run *task.Run, s *settings, t reflect.Type) error {
	if !s.json || run.Resumed() || t == reflect.TypeFor[[]byte]() {
		return nil
	}
	for _, path := range s.fields {
		if !canon.CanHave(t, path) && !canon.Has(run.Message.Payload, path) {
			return semel.Permanent(fmt.Errorf(
				"semel: consumer.Fields lists %q, but neither %s nor the payload has such a JSON member, so it tells no tasks apart", path, t))
		}
	}
	return nil
}
