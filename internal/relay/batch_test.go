package relay

import (
	"slices"
	"testing"

	"github.com/semel/semel/internal/message"
)

func TestNoMessageWaitsForTheSearchOfAnotherStream(t *testing.T) {
	b := new(batch)
	for _, doubtedIn := range []string{"A", "", "B", "A"} {
		row := &message.Outgoing{SearchFrom: message.StreamPosition{Stream: doubtedIn}}
		b.chains = append(b.chains, chain{{row: row, inDoubt: doubtedIn != ""}})
	}
	var parts [][]string
	for _, part := range b.split() {
		var streams []string
		for m := range part.messages() {
			streams = append(streams, m.row.SearchFrom.Stream)
		}
		parts = append(parts, streams)
	}
	if want := [][]string{{"A", "A"}, {""}, {"B"}}; !slices.EqualFunc(parts, want, slices.Equal) {
		t.Errorf("the parts are %q, want %q", parts, want)
	}
}
