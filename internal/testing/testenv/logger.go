package testenv

import (
	"log/slog"
	"sync"
	"testing"
)

// maxShown is how much of the end of a log a failed test shows.
const maxShown = 64 << 10

// Logger returns a logger whose lines are shown only if the test fails. It is
// safe to use after the test has ended.
func Logger(t testing.TB) *slog.Logger {
	log := &logBuffer{}
	t.Cleanup(func() {
		log.mu.Lock()
		defer log.mu.Unlock()
		showOnFailure(t, "log", string(log.text))
	})
	return slog.New(slog.NewTextHandler(log, &slog.HandlerOptions{Level: slog.LevelDebug}))
}

func showOnFailure(t testing.TB, title, text string) {
	if !t.Failed() || text == "" {
		return
	}
	if len(text) > maxShown {
		text = "[earlier lines left out]\n" + text[len(text)-maxShown:]
	}
	t.Logf("%s:\n%s", title, text)
}

type logBuffer struct {
	mu   sync.Mutex
	text []byte
}

func (b *logBuffer) Write(line []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if len(b.text) > 4*maxShown {
		b.text = append(b.text[:0], b.text[2*maxShown:]...)
	}
	b.text = append(b.text, line...)
	return len(line), nil
}
