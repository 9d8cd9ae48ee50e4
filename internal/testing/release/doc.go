// Package release holds the tests that compare this checkout with the releases, which
// they build from git history. They need the tag deployment, and apidiff on PATH.
package release
