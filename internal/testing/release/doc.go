// Package release gets the last release from git history, and holds the tests
// that compare this checkout with it. They need the tag deployment, and apidiff
// on PATH.
package release
