//go:build race && !deployment

package testenv

// buildWithRace has Build use the race detector if the test does. The programs then
// share the test's compiled packages, which spares a cold cache a second build of
// every dependency. The tests tagged deployment put them under load, and do without.
const buildWithRace = true
