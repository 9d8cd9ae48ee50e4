//go:build !race || deployment

package testenv

const buildWithRace = false
