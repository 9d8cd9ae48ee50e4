package main

import (
	"regexp"
	"strings"
	"testing"
)

func TestEveryInterfaceIsTimed(t *testing.T) {
	var out strings.Builder
	if err := run(t.Context(), options{calls: 1, small: 100, large: 5000, only: regexp.MustCompile("")}, &out); err != nil {
		t.Fatal(err)
	}
	if rows := regexp.MustCompile(`(?m)( \| \d+\.\d\d){4} \|$`).FindAllString(out.String(), -1); len(rows) != 22 {
		t.Errorf("got %d rows of figures, want 22:\n%s", len(rows), &out)
	}
}
