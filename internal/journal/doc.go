// Package journal has the steps of a long task, which a later run replays: memos
// (memo.go), outside calls (call.go), and waits for signals, timers and children
// (wait.go). Its host, package task, decides what becomes of a run that a step has stopped.
package journal
