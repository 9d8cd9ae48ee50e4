// Package queue decides what runs next.
package queue
