package main

import (
	"strings"
	"testing"

	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/tasks"
)

func TestEraseAsksFirstAndNamesUnfinishedWork(t *testing.T) {
	o := newOpShell(t)
	o.Park("permanent")
	key := testenv.Value[string](o.Env, `SELECT key FROM semel.task_pending`)
	o.says(o.semel(exitAttention, "erase", "--key", key, "--yes"), key, "dead", "Nothing was erased.")
	o.semel(0, "discard", "--key", key, "--yes")

	o.semel(exitUsage, "erase", "--scope", "acme", "--yes")
	o.semel(exitUsage, "erase", "--scope", "acme", "--key", "", "--yes")
	o.semel(exitNoMatch, "erase", "--key", key, "--scope", "another", "--yes")
	_, asked := o.typed("n\n", 1, "erase", "--root", key)
	o.says(asked, "Would erase the data in 2 rows.", "cannot reach", "not confirmed")
	done, _ := o.typed("y\n", 0, "erase", "--root", key, "--delete-messages")
	o.says(done, "Erased the data in 2 rows.")
	o.says(o.semel(0, "inspect", key), "erase by", "(erased by Semel)")
}

func TestStateSaysThatAResultWasErased(t *testing.T) {
	var out strings.Builder
	err := stateSheet("", "k", tasks.State{Phase: tasks.Done, Erased: true}).print(&out)
	if err != nil || !strings.Contains(out.String(), "(erased by Semel)") {
		t.Errorf("got %q, %v", &out, err)
	}
}
