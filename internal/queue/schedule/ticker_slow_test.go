//go:build slow || deployment

package schedule_test

import "testing"

func TestTenThousandSchedules(t *testing.T) { manySchedules(t, 10_000) }
