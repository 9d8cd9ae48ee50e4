package main

import (
	"strings"
	"testing"
)

func TestHelpGivesADurationNoDefaultOfZero(t *testing.T) {
	t.Parallel()
	relay := relayCommand(new(servers))
	allowDays(relay)
	if help := relay.Flags().FlagUsages(); !strings.Contains(help, "(default 24h)\n") || strings.Contains(help, "(default 0") {
		t.Errorf("the help is\n%s", help)
	}
}
