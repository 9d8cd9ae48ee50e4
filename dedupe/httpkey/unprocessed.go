package httpkey

import "regexp"

// unprocessedStream matches the errors by which net/http tells of an HTTP/2 server's
// promise that it has not processed a request and will not (RFC 9113, section 8.7):
// REFUSED_STREAM, and a GOAWAY that names an earlier stream as its last. They have no
// type to test for. The whole text must match, since other errors quote what a server
// sent; a wording that changes only makes the outcome unknown again.
var unprocessedStream = regexp.MustCompile(`^(http2: Transport: cannot retry err \[(` +
	`stream error: stream ID \d+; REFUSED_STREAM; received from peer|http2: Transport received Server's graceful shutdown GOAWAY` +
	`)\] after Request\.Body was written; define Request\.GetBody to avoid this error` +
	`|http2: Transport received GOAWAY from server ErrCode:[\w ]+)$`)
