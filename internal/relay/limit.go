package relay

import "sync"

const smallestBatch = 16

// batchLimit is how many messages the relay claims at once. It falls when a claim
// runs out before its messages are published. On servers that are too slow for a
// full batch within a lease, relays would otherwise claim and give back for ever.
type batchLimit struct {
	mu sync.Mutex
	// shortBy is how far the limit is below batchSize.
	shortBy int
}

func (l *batchLimit) get() int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return batchSize - l.shortBy
}

// adjust is told whether a batch was done in time.
func (l *batchLimit) adjust(inTime bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	limit := batchSize - l.shortBy
	if inTime {
		limit = min(limit+limit/4, batchSize)
	} else {
		limit = max(limit/4, smallestBatch)
	}
	l.shortBy = batchSize - limit
}
