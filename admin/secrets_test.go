package admin_test

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/semel/semel/consumer"
)

func TestASecretThatAnEarlierReleaseStoredIsNotShown(t *testing.T) {
	d := newDesk(t)
	d.shipping()
	d.must(consumer.Submit(t.Context(), d.JS, "tasks.shop.doomed", "k", "street"))
	d.await(1, `SELECT count(*) FROM semel.task_pending WHERE state = 'dead'`)
	for _, table := range []string{"task_pending", "task_attempts"} {
		d.Exec(`UPDATE semel.` + table + ` SET error = 'Post "https://api.test/run?key=hunter2": EOF'`)
	}
	timeline, err := d.Inspect(t.Context(), "", "k")
	d.must(err)
	state, err := d.State(t.Context(), "", "k")
	d.must(err)
	shown, err := json.Marshal([]any{timeline, state})
	d.must(err)
	if strings.Contains(string(shown), "hunter2") || strings.Count(string(shown), "run?REDACTED") != 3 {
		t.Errorf("an operator is shown %s", shown)
	}
}
