package proxy

import (
	"context"
	"fmt"
	"net/http"
	"time"

	"github.com/semel/semel/internal/request"
	"github.com/semel/semel/internal/request/httpwait"
)

func (p *Proxy) serveRead(w http.ResponseWriter, r *http.Request) {
	share := p.readers.Share()
	defer share.Release()
	if !share.Take(callMemory + request.HeaderSize(r.Header)) {
		p.refuse(w, r, request.Overloaded())
		return
	}
	out := httpwait.NewWriter(w, r, p.cfg.Timeout)
	defer out.Finish()
	p.passOn.ServeHTTP(out, r)
}

type readTransport struct{ *Proxy }

// RoundTrip passes on a request that changes nothing. The upstream has the timeout to
// begin its answer, and as long again for each next piece, so a download or a
// stream of events may last.
func (p readTransport) RoundTrip(req *http.Request) (*http.Response, error) {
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
