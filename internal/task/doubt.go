package task

import (
	"context"
	"errors"
	"io"
	"net"
	"net/url"
	"strings"
	"syscall"

	"github.com/jackc/pgx/v5/pgconn"
)

// leavesDoubt reports whether err is a timeout or a lost connection that did
// not come from Postgres. A failed dial sent nothing.
func leavesDoubt(err error) bool {
	if op, ok := errors.AsType[*net.OpError](err); ok {
		return op.Op != "dial" && !pgconn.Timeout(err)
	}
	if pgconn.Timeout(err) || pgconn.SafeToRetry(err) {
		return false
	}
	if netErr, ok := errors.AsType[net.Error](err); ok && netErr.Timeout() {
		return true
	}
	if urlErr, ok := errors.AsType[*url.Error](err); ok && urlErr.Op != "parse" {
		return true
	}
	for _, cause := range [...]error{context.DeadlineExceeded, io.EOF, io.ErrUnexpectedEOF, syscall.ECONNRESET, syscall.EPIPE} {
		if errors.Is(err, cause) {
			return true
		}
	}
	// These lose their type under %v, or have one that this package cannot import.
	for _, phrase := range [...]string{
		"context deadline exceeded", "i/o timeout", "connection reset by peer", "Client.Timeout exceeded", "nats: timeout",
		"code = DeadlineExceeded", "code = Unavailable",
	} {
		if strings.Contains(err.Error(), phrase) {
			return true
		}
	}
	return false
}
