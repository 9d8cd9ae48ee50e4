package request

import (
	"context"
	"errors"
	"io"
	"slices"
	"sync"
	"time"
)

// Errors of a [Share].
var (
	ErrNoRoom   = errors.New("too many bytes are in flight")
	ErrTooLarge = errors.New("the body is over the limit")
)

// Overloaded is the problem of a request for which a [Budget] has no room.
func Overloaded() *Problem {
	return &Problem{Code: CodeOverloaded, RetryAfter: time.Second,
		Detail: "The server has too many bytes in flight to take this request now. Send it again with the same key."}
}

// Budget bounds the sum of the bytes that requests hold in memory.
//
// A share grows only if it leaves 16 times its own size free, or a quarter of
// the budget if that is less. So requests of any size, however many, leave room
// for smaller ones, and no share can exceed three quarters of the budget.
type Budget struct {
	size int

	mu      sync.Mutex
	used    int
	waiting []*wish
}

// wish is a call of [Share.Wait] that has not been granted.
type wish struct {
	share   *Share
	bytes   int
	granted chan struct{}
}

// NewBudget returns a budget of size bytes.
func NewBudget(size int) *Budget { return &Budget{size: size} }

// Used returns the bytes that are taken.
func (b *Budget) Used() int {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.used
}

func (b *Budget) largestShare() int { return b.size - b.size/4 }

// Share is what one request holds of a [Budget]. It is safe for concurrent use.
type Share struct {
	budget *Budget
	held   int
}

// Share returns an empty share, which must be released.
func (b *Budget) Share() *Share { return &Share{budget: b} }

// Take adds n bytes to the share, or reports that there is no room.
func (s *Share) Take(n int) bool {
	s.budget.mu.Lock()
	defer s.budget.mu.Unlock()
	return s.take(n)
}

func (s *Share) take(n int) bool {
	b := s.budget
	if n > b.size-b.used || n > 0 && b.size-b.used-n < 16*min(s.held+n, b.size/64) {
		return false
	}
	s.held += n
	b.used += n
	return true
}

// Wait is [Share.Take] for bytes that are worth waiting for, until ctx ends. Ask
// for all of them at once: shares that wait while they hold a part block each other.
func (s *Share) Wait(ctx context.Context, n int) bool {
	b, w := s.budget, &wish{s, n, make(chan struct{})}
	b.mu.Lock()
	if s.take(n) {
		b.mu.Unlock()
		return true
	}
	b.waiting = append(b.waiting, w)
	b.mu.Unlock()
	select {
	case <-w.granted:
		return true
	case <-ctx.Done():
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	i := slices.Index(b.waiting, w)
	if i >= 0 {
		b.waiting = slices.Delete(b.waiting, i, i+1)
	}
	return i < 0
}

// Keep gives back all but n bytes.
func (s *Share) Keep(n int) {
	b := s.budget
	b.mu.Lock()
	defer b.mu.Unlock()
	if n >= s.held {
		return
	}
	b.used -= s.held - n
	s.held = n
	b.waiting = slices.DeleteFunc(b.waiting, func(w *wish) bool {
		fits := w.share.take(w.bytes)
		if fits {
			close(w.granted)
		}
		return fits
	})
}

// resize makes the share n bytes, or reports that there is no room.
func (s *Share) resize(n int) bool {
	s.Keep(n)
	s.budget.mu.Lock()
	defer s.budget.mu.Unlock()
	return s.take(n - s.held)
}

// Release gives everything back. The share can be used again.
func (s *Share) Release() { s.Keep(0) }

// ReadAll reads a body of at most limit bytes, and takes each byte before it is
// allocated. A declared length, which is negative if there is none, is refused
// before anything is read. Besides r's errors it returns [ErrTooLarge] and [ErrNoRoom].
func (s *Share) ReadAll(r io.Reader, declared int64, limit int) ([]byte, error) {
	taken := 0
	return ReadAll(r, declared, limit, func(size int) bool {
		more := size - taken
		taken = size
		return s.Take(more)
	})
}

// ReadAll is [Share.ReadAll] with a function that makes room for the body to reach a size.
func ReadAll(r io.Reader, declared int64, limit int, grow func(size int) bool) ([]byte, error) {
	if limit < 0 || declared > int64(limit) {
		return nil, ErrTooLarge
	}
	var body []byte
	// One byte more than is expected lets the end be seen without growing.
	for room := max(int(declared), min(512, limit)) + 1; ; room = min(2*room, limit) + 1 {
		if !grow(room) {
			return nil, ErrNoRoom
		}
		body = append(make([]byte, 0, room), body...)
		for len(body) < room {
			n, err := r.Read(body[len(body):room])
			body = body[:len(body)+n]
			switch {
			case len(body) > limit:
				return nil, ErrTooLarge
			case err == io.EOF: // A wrapped EOF is a body that broke off.
				return body, nil
			case err != nil:
				return nil, err
			}
		}
	}
}
