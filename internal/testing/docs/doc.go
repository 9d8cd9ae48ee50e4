// Package docs has only tests. They check the README and the manual: that links
// lead somewhere, that the Go code compiles, and that the guide's program works.
package docs
