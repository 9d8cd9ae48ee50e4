package gateway

import (
	"bufio"
	"errors"
	"fmt"
)

var errTooLarge = fmt.Errorf("a message is over the limit of %d bytes", maxMessage)

// readLine returns the next line, with its ending. A line that is too long is
// skipped, with errTooLarge.
func readLine(r *bufio.Reader) ([]byte, error) {
	var line []byte
	for size := 0; ; {
		part, err := r.ReadSlice('\n')
		size += len(part)
		if size <= maxMessage {
			line = append(line, part...)
		}
		switch {
		case errors.Is(err, bufio.ErrBufferFull):
		case size > maxMessage:
			return nil, errTooLarge
		case err != nil && size == 0:
			return nil, err
		default:
			return line, nil
		}
	}
}
