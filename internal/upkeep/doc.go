// Package upkeep has the chores of a running worker or relay: it paces purges, keeps
// the copy on the list that doctor shows, ends the sessions of vanished clients, and
// reads the gauges. What a purge deletes is beside the feature that wrote it.
package upkeep
