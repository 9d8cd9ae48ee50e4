package proxy

import (
	"context"
	"fmt"
	"net/http"
	"time"

	"github.com/semel/semel/internal/request/httpwait"
)

// read passes on a request that changes nothing. The upstream has the timeout to
// begin its answer, and as long again for each next piece, so a download or a
// stream of events may last.
func (p *Proxy) read(req *http.Request) (*http.Response, error) {
	ctx, abort := context.WithCancel(req.Context())
	unanswered := time.AfterFunc(p.cfg.Timeout, abort)
	resp, err := p.reads.RoundTrip(req.WithContext(ctx))
	if inTime := unanswered.Stop(); err != nil {
		abort()
		if !inTime {
			err = fmt.Errorf("no answer within %s: %w", p.cfg.Timeout, err)
		}
		return nil, err
	}
	// An upgraded connection belongs to its two ends, and is closed with the request.
	if resp.StatusCode != http.StatusSwitchingProtocols {
		resp.Body = httpwait.Body(resp.Body, p.cfg.Timeout, abort)
	}
	return resp, nil
}
