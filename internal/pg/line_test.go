package pg

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"
)

// join enters the line in the background, and returns once it has a place or waits for one.
func join(ctx context.Context, l *Line, opening *Batch) <-chan error {
	entered := make(chan error, 1)
	go func() {
		_, err := l.Enter(ctx, opening, time.Minute)
		entered <- err
	}()
	synctest.Wait()
	return entered
}

func TestLineAdmitsInOrderAndForgetsWhoGivesUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := &Line{size: 1}
		impatient, giveUp := context.WithCancel(t.Context())
		holder, quitter, second, third := join(t.Context(), l, nil), join(impatient, l, nil), join(t.Context(), l, nil), join(t.Context(), l, nil)
		giveUp()
		if held, quit := <-holder, <-quitter; held != nil || !errors.Is(quit, context.Canceled) {
			t.Fatalf("the holder got %v, and the one that gave up %v", held, quit)
		}
		l.Leave()
		if err := <-second; err != nil {
			t.Fatal(err)
		}
		if synctest.Wait(); len(third) > 0 {
			t.Fatal("two have the one place")
		}
		l.resize(2)
		if err := <-third; err != nil {
			t.Fatal(err)
		}
	})
}

func TestLineIsWaitedOutOnlyWhileItMoves(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := &Line{size: 1}
		var places []<-chan error
		for range 5 {
			places = append(places, join(t.Context(), l, nil))
		}
		for range 3 {
			time.Sleep(45 * time.Second)
			l.Leave()
		}
		for i, entered := range places {
			if err := <-entered; (err != nil) != (i == 4) {
				t.Errorf("number %d in the line got %v", i, err)
			}
		}
	})
}
