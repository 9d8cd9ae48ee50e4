//go:build !race

package testenv

const patience = Timeout
