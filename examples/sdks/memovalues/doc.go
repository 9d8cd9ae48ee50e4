// Package memovalues shows, in its tests, which of the model SDKs' values a memo can
// keep, and what to store in place of the others.
package memovalues
