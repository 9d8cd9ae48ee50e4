package request

import (
	"context"
	"errors"
	"io"
	"strings"
	"testing"
	"testing/iotest"
	"testing/synctest"
	"time"
)

func TestRequestsOfAnySizeLeaveRoomForSmallerOnes(t *testing.T) {
	budget := NewBudget(64 << 20)
	for _, size := range []int{8 << 20, 256 << 10, 16 << 10, 1 << 10} {
		taken := 0
		for budget.Share().Take(size) {
			taken++
		}
		if taken == 0 || budget.Used() > 64<<20 {
			t.Errorf("%d shares of %d bytes were taken, and %d bytes are used", taken, size, budget.Used())
		}
	}
}

func TestAWaitEndsWithRoomOrWithItsContext(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		budget := NewBudget(1000)
		first, second := budget.Share(), budget.Share()
		first.Take(700)
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		if second.Wait(ctx, 500) {
			t.Fatal("the budget was exceeded")
		}
		time.AfterFunc(time.Second, func() { first.Keep(100) })
		if !second.Wait(t.Context(), 500) || budget.Used() != 600 {
			t.Fatalf("%d bytes are used", budget.Used())
		}
	})
}

func TestReadAllKeepsToTheLimitAndTheBudget(t *testing.T) {
	for _, c := range []struct {
		size, declared, limit int
		want                  error
	}{
		{0, 0, 10, nil}, {5000, 5000, 5000, nil}, {5000, -1, 5000, nil}, {5000, 3, 5000, nil},
		{5001, -1, 5000, ErrTooLarge}, {0, 5001, 5000, ErrTooLarge}, {11, -1, 10, ErrTooLarge},
		{0, 9000, 9000, ErrNoRoom}, {9000, -1, 9000, ErrNoRoom},
	} {
		budget, sent := NewBudget(10000), strings.Repeat("x", c.size)
		share := budget.Share()
		body, err := share.ReadAll(iotest.HalfReader(strings.NewReader(sent)), int64(c.declared), c.limit)
		if !errors.Is(err, c.want) || err == nil && (string(body) != sent || budget.Used() != cap(body)) {
			t.Errorf("%+v: read %d bytes, took %d: %v", c, len(body), budget.Used(), err)
		}
		if share.Release(); budget.Used() != 0 {
			t.Errorf("%+v: %d bytes were not given back", c, budget.Used())
		}
	}
	if _, err := NewBudget(10000).Share().ReadAll(iotest.ErrReader(io.ErrUnexpectedEOF), 5, 10); !errors.Is(err, io.ErrUnexpectedEOF) {
		t.Errorf("a body that broke off gave %v", err)
	}
}
