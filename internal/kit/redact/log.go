package redact

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
)

// Logger returns one that redacts its attributes, and then logs to the given one, or to
// the default if that is nil.
func Logger(logger *slog.Logger) *slog.Logger {
	logger = cmp.Or(logger, slog.Default())
	if _, redacts := logger.Handler().(handler); redacts {
		return logger
	}
	return slog.New(handler{logger.Handler()})
}

type handler struct{ slog.Handler }

func (h handler) Handle(ctx context.Context, r slog.Record) error {
	clean := slog.NewRecord(r.Time, r.Level, Text(r.Message), r.PC)
	r.Attrs(func(a slog.Attr) bool {
		clean.AddAttrs(attribute(a))
		return true
	})
	return h.Handler.Handle(ctx, clean)
}

func (h handler) WithAttrs(attrs []slog.Attr) slog.Handler {
	clean := make([]slog.Attr, len(attrs))
	for i, a := range attrs {
		clean[i] = attribute(a)
	}
	return handler{h.Handler.WithAttrs(clean)}
}

func (h handler) WithGroup(name string) slog.Handler { return handler{h.Handler.WithGroup(name)} }

// attribute gives only the text of an error that had a credential, since a handler may look inside one.
func attribute(a slog.Attr) slog.Attr {
	kind := a.Value.Kind()
	if kind != slog.KindString && kind != slog.KindAny || a.Key == "key" || a.Key == "scope" { // An operator needs those two as they are.
		return a
	}
	whole := fmt.Sprint(a.Value.Any())
	if text := Text(whole); text != whole {
		return slog.String(a.Key, text)
	}
	return a
}
