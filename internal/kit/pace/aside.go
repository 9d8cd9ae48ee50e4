package pace

import "sync"

// Aside calls fn on a goroutine of its own, and waits for it. It is for a caller of which
// thousands then sit idle: a query would double the stack of each, for good.
func Aside(fn func()) {
	var done sync.WaitGroup
	done.Go(fn)
	done.Wait()
}
