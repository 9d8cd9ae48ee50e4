package digest

import (
	"crypto/sha256"
	"encoding/hex"
	"strings"
	"testing"
)

func TestEachPartFollowsItsLength(t *testing.T) {
	long := strings.Repeat("x", 258)
	want := sha256.Sum256([]byte("\x00\x00\x00\x01d" + "\x00\x00\x00\x00" + "\x00\x00\x00\x02é" + "\x00\x00\x01\x02" + long))
	if got := Sum("d", "", "é", long); got != want {
		t.Errorf("got %x, want %x", got, want)
	}
	if got := Hex("d", "", "é", long); got != hex.EncodeToString(want[:16]) {
		t.Errorf("got %s, want the first half of %x", got, want)
	}
}
