package canon

import (
	"log/slog"
	"sync"
)

var warnedTypes sync.Map

// MarshalAndWarn is Codec.Marshal for a sender that has no configuration of its own.
// What JSON would lose goes to the default logger, once for each type.
func MarshalAndWarn(payload any) ([]byte, error) {
	data, err := Codec{}.Marshal(payload)
	if err != nil {
		return nil, err
	}
	if loss := LostInSending(payload, data); loss != nil {
		if _, warned := warnedTypes.LoadOrStore(loss.Type, true); !warned {
			slog.Warn("semel: a payload is not sent whole; this is logged once", "problem", loss)
		}
	}
	return data, nil
}
