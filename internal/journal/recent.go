package journal

import (
	"container/list"
	"sync"

	"github.com/semel/semel/internal/pg"
)

// maxRecent bounds the bytes of the journals that a worker keeps between their tasks' runs.
const maxRecent = 64 << 20

// recent has the journals of the tasks that were last put aside. Every wait is a rerun, so
// without it a conversation would read its whole past at each turn.
type recent struct {
	mu     sync.Mutex
	byTask map[pg.ID]*list.Element
	// queue has a keptJournal for each, oldest first.
	queue list.List
	bytes int
}

type keptJournal struct {
	task    pg.ID
	journal *taskJournal
	bytes   int
}

// take hands over a task's journal, which is empty if none was kept.
func (r *recent) take(task pg.ID) *taskJournal {
	r.mu.Lock()
	defer r.mu.Unlock()
	if kept := r.byTask[task]; kept != nil {
		return r.remove(kept)
	}
	return new(taskJournal)
}

func (r *recent) keep(task pg.ID, journal *taskJournal) {
	bytes := journal.size()
	r.mu.Lock()
	defer r.mu.Unlock()
	if bytes == 0 || bytes > maxRecent || r.byTask[task] != nil {
		return
	}
	if r.byTask == nil {
		r.byTask = map[pg.ID]*list.Element{}
	}
	r.byTask[task] = r.queue.PushBack(keptJournal{task, journal, bytes})
	for r.bytes += bytes; r.bytes > maxRecent; {
		r.remove(r.queue.Front())
	}
}

func (r *recent) remove(element *list.Element) *taskJournal {
	kept := r.queue.Remove(element).(keptJournal)
	delete(r.byTask, kept.task)
	r.bytes -= kept.bytes
	return kept.journal
}

// KeepJournal is for a run that is over, and whose task will run again.
func (r *Run) KeepJournal() {
	if !r.recall.mu.TryLock() {
		return // A goroutine that the handler left behind is still reading it.
	}
	defer r.recall.mu.Unlock()
	if r.recall.journal != nil && r.waits != nil {
		r.recent.keep(r.Caller.Lease.ID, r.recall.journal)
		r.recall.journal = nil
	}
}
