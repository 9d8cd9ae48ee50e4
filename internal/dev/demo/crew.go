package demo

import (
	"bytes"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"

	"github.com/semel/semel/internal/dev/process"
)

// copies is how many worker processes each side has.
const copies = 3

// crew is the running worker processes.
type crew struct{ workers []worker }

type worker struct {
	*process.Process
	job job
}

func (c *crew) hire(d *demo, act string, s side) error {
	j := d.job
	j.Act, j.Side = act, s
	// On standard input, a password shows in no list of processes.
	input, err := json.Marshal(j)
	if err != nil {
		return err
	}
	p, err := process.Start(process.Options{Path: d.Executable, Args: []string{d.WorkerCommand}, Stdin: bytes.NewReader(input)})
	if err != nil {
		return fmt.Errorf("start a worker: %w", err)
	}
	c.workers = append(c.workers, worker{p, j})
	return nil
}

// replace kills one of a side's workers with SIGKILL, and starts another. It
// spares the newest, which may have no task yet.
func (c *crew) replace(d *demo, s side) error {
	var candidates []int
	for i, w := range c.workers {
		if w.job.Side == s {
			candidates = append(candidates, i)
		}
	}
	i := candidates[rand.IntN(len(candidates)-1)]
	victim := c.workers[i]
	victim.Kill()
	c.workers = slices.Delete(c.workers, i, i+1)
	return c.hire(d, victim.job.Act, s)
}

// check fails if a worker has ended that nobody killed.
func (c *crew) check() error {
	for _, w := range c.workers {
		if w.Exited() {
			return fmt.Errorf("a %s worker ended by itself:\n%s", w.job.Side, w.lastWords())
		}
	}
	return nil
}

func (c *crew) lastWords() string {
	var all []string
	for _, w := range c.workers {
		all = append(all, w.lastWords())
	}
	return strings.Join(all, "\n")
}

func (w worker) lastWords() string {
	lines := strings.Split(strings.TrimSpace(w.Output()), "\n")
	return strings.Join(lines[max(0, len(lines)-10):], "\n")
}

func (c *crew) dismiss() {
	for _, w := range c.workers {
		w.Kill()
	}
}
