package httptasks

import (
	"encoding/json"
	"net/http"
	"time"
	"unicode/utf8"

	"github.com/semel/semel/internal/request"
	"github.com/semel/semel/tasks"
)

// shownState is what callers see of a [tasks.State]. Nothing reaches them that is not listed here.
type shownState struct {
	Key    string          `json:"key"`
	Phase  tasks.Phase     `json:"state"`
	Reason string          `json:"reason,omitempty"`
	Error  string          `json:"error,omitempty"`
	Until  time.Time       `json:"until,omitzero"`
	Waits  []tasks.Wait    `json:"waits,omitempty"`
	Paused bool            `json:"paused,omitempty"`
	Unread []tasks.Unread  `json:"unread,omitempty"`
	Result json.RawMessage `json:"result,omitempty"`
	// ResultBytes is a result that is not JSON.
	ResultBytes []byte `json:"result_base64,omitempty"`
	Erased      bool   `json:"erased,omitempty"`
	Cancelled   string `json:"cancelled,omitempty"`
	Unfinished  bool   `json:"unfinished"`
}

func (c *call) show(s tasks.State) shownState {
	shown := shownState{
		Key: c.key, Phase: s.Phase, Reason: s.Reason, Until: s.Until, Waits: s.Waits, Paused: s.Paused,
		Unread: s.Unread, Erased: s.Erased, Cancelled: s.Cancelled, Unfinished: s.Unfinished,
	}
	if c.cfg.ShowErrors && s.Phase != tasks.Waiting { // A wait is no failure.
		shown.Error = s.Error
	}
	if isJSON(s.Result) {
		shown.Result = s.Result
	} else {
		shown.ResultBytes = s.Result
	}
	return shown
}

func isJSON(result []byte) bool { return json.Valid(result) && utf8.Valid(result) }

// state answers 200 for an unknown key too, since its task may be in its stream.
func (c *call) state() *request.Problem {
	ctx, cancel := c.bounded()
	defer cancel()
	state, err := c.client.State(ctx, c.key)
	if err != nil {
		return c.failed(err)
	}
	// Only now, or a task could arrive between the check and the read.
	if _, problem := c.checkReach(); problem != nil {
		return problem
	}
	return respondJSON(c, http.StatusOK, c.show(state))
}
