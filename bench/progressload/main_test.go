package main

import (
	"os"
	"regexp"
	"strings"
	"testing"
	"time"
)

func TestMain(m *testing.M) {
	if os.Getenv(workerVariable) != "" {
		main()
		return
	}
	m.Run()
}

func TestEachLoadIsMeasured(t *testing.T) {
	var out strings.Builder
	if err := run(t.Context(), options{tasks: 3, idle: 3, duration: 200 * time.Millisecond}, &out); err != nil {
		t.Fatal(err)
	}
	if rows := regexp.MustCompile(`(?m)^\| \d+ \|.* ms \|$`).FindAllString(out.String(), -1); len(rows) != 3 {
		t.Errorf("got %d rows of figures, want 3:\n%s", len(rows), &out)
	}
}
