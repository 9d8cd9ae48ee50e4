package main

import (
	"regexp"
	"strings"
	"testing"
)

func TestStatusNamesABlockedKeyItsHeadAndTheCount(t *testing.T) {
	o := newOpShell(t)
	o.Block(o.Config("bank"), "a1\x1b[2J")
	output := o.semel(0, "status")
	o.says(output, "Queue of bank: 3 tasks in 1 scope")
	if !regexp.MustCompile(`(?m)^a1\S* +acme +post-0 +dead +permanent .* 3$`).MatchString(output) || strings.Contains(output, "\x1b") {
		t.Errorf("the status is:\n%s", output)
	}
}
