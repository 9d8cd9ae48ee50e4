// Package queue decides what runs next. Its [Scheduler] runs tasks in lanes, each as a
// [Delivery]. They come straight from the feed, or from the queue: the table task_pending,
// which has every task that is parked or waits for its turn.
//
// Into the queue, for a worker with order, turns or priority:
//
//	intake.go      copies messages to Postgres, and acks them
//	placer.go      puts those with an ordering key in their tracks, once all earlier ones are copied
//	order.go       keeps copies without ordering keys from overtaking
//
// Out of it, for every worker:
//
//	due.go         finds the turns that have tasks due
//	turns.go       says whose turn is next
//	dispatcher.go  leases tasks for the lanes, and gives them back when they have run
//
// lanes.go shares the lanes out, backlog.go forms batches, and demand.go says how
// many tasks to ask for.
package queue
