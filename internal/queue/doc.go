// Package queue decides what runs next. Its [Scheduler] gets tasks from three
// places, each as a [Delivery], and runs them in lanes:
//
//	scheduler.go  fresh messages, from the feed
//	due.go        parked tasks, from Postgres, when they are due
//	queueing.go   the queue in Postgres, which gives tasks their order and scopes their turns
//
// lanes.go shares the lanes out, backlog.go forms batches, and demand.go says how
// many tasks to ask for.
package queue
