package demo

import (
	"bytes"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"

	"github.com/semel/semel/internal/dev/demo/provider"
	"github.com/semel/semel/internal/dev/process"
)

// copies is how many worker processes each side has.
const copies = 3

// crew is the running worker processes of each side, oldest first.
type crew [2]process.Fleet

func (c *crew) hire(d *demo, act string, s side) error {
	j := d.job
	j.Act, j.Side, j.Provider = act, s, provider.Client(d.providers[s].URL())
	// On standard input, a password shows in no list of processes.
	input, err := json.Marshal(j)
	if err != nil {
		return err
	}
	p, err := process.Start(process.Options{Path: d.Executable, Args: []string{d.WorkerCommand}, Stdin: bytes.NewReader(input)})
	if err != nil {
		return fmt.Errorf("start a worker: %w", err)
	}
	c[s] = append(c[s], p)
	return nil
}

// replace kills one of a side's workers with SIGKILL, and starts another. It
// spares the newest, which may have no task yet.
func (c *crew) replace(d *demo, act string, s side) error {
	i := rand.IntN(len(c[s]) - 1)
	c[s][i].Kill()
	c[s] = slices.Delete(c[s], i, i+1)
	return c.hire(d, act, s)
}

// check fails if a worker has ended that nobody killed.
func (c *crew) check() error {
	for s, workers := range c {
		if err := workers.Alive(); err != nil {
			return fmt.Errorf("a %s worker: %w", side(s), err)
		}
	}
	return nil
}

func (c *crew) lastWords() string {
	var all []string
	for _, w := range slices.Concat(c[:]...) {
		all = append(all, w.Tail(10))
	}
	return strings.Join(all, "\n")
}

func (c *crew) dismiss() { slices.Concat(c[:]...).Kill() }
