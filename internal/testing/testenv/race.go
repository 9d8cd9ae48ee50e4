//go:build race

package testenv

// patience is how long a test waits for a condition. The detector makes all several times slower.
const patience = 3 * Timeout
