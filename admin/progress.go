package admin

import (
	"bytes"
	"context"
	"encoding/json"
	"maps"
	"slices"
	"strings"

	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/progress"
)

// Progress is one stream of a task's progress.
type Progress struct {
	Stream string `json:"stream"`
	Events int    `json:"events"`
	// Text joins the events that are strings, or have only the member "text". Any other is a line of JSON.
	Text string `json:"text"`
	// Cut is set if Text has only the last 8 KiB.
	Cut bool `json:"cut,omitempty"`
}

const maxProgressText = 8 << 10

func (t *Timeline) readProgress(ctx context.Context, db *pg.DB) (all []Progress, err error) {
	streams := progress.Streams{}
	if err := progress.NewHub(db).NewReader(t.Scope, t.Key, progress.Cursor{}).CatchUp(ctx, streams); err != nil {
		return nil, err
	}
	for _, name := range cut(t, slices.Sorted(maps.Keys(streams))) {
		if events := streams[name]; len(events) > 0 {
			whole := joinEvents(events)
			from := max(len(whole)-maxProgressText, 0)
			all = append(all, Progress{Stream: name, Events: len(events), Text: strings.ToValidUTF8(string(whole[from:]), ""), Cut: from > 0})
		}
	}
	return all, nil
}

func joinEvents(events [][]byte) (whole []byte) {
	for _, event := range events {
		if text, isText := textOf(event); isText {
			whole = append(whole, text...)
			continue
		}
		if len(whole) > 0 && !bytes.HasSuffix(whole, []byte("\n")) {
			whole = append(whole, '\n')
		}
		whole = append(append(whole, event...), '\n')
	}
	return whole
}

func textOf(event []byte) (text string, isText bool) {
	if inner, isObject := bytes.CutPrefix(event, []byte(`{"text":`)); isObject { // Events are compact.
		event = inner[:len(inner)-1]
	}
	isText = event[0] == '"' && json.Unmarshal(event, &text) == nil
	return text, isText
}
