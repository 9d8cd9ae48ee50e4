package main

import (
	"bufio"
	"bytes"
	"compress/gzip"
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/andybalholm/brotli"

	"github.com/semel/semel"
)

const (
	// targetMB is what the proxy's resident size must stay under.
	targetMB = 400
	// loadLasts is how long a client waits for its answer, or stalls.
	loadLasts = 8 * time.Second
)

// crowd is clients that each send the same bytes, after a line and a key of their own.
type crowd struct {
	clients int
	line    string
	rest    []byte
	// deaf clients read only the head of their answer.
	deaf bool
}

type load struct {
	name   string
	crowds []crowd
}

func posting(clients int, header string, declared int, body []byte) crowd {
	return crowd{clients: clients, line: "POST /small", rest: append(fmt.Appendf(nil, "%sContent-Length: %d\r\n\r\n", header, declared), body...)}
}

// bombs inflate to JSON that is just under the limit, and costly to sort.
func bombs(coding string, compress func(io.Writer) io.WriteCloser) crowd {
	var body bytes.Buffer
	w := compress(&body)
	_, _ = io.WriteString(w, "{"+strings.Repeat(`"b":0,"a":0,`, 690_000)+`"":0}`) // A buffer takes it all.
	_ = w.Close()
	return posting(100, "Content-Encoding: "+coding+"\r\n", body.Len(), body.Bytes())
}

func upstream() http.HandlerFunc {
	huge := make([]byte, 1_000_000)
	_, _ = rand.Read(huge) // It never fails.
	bodies := map[string][]byte{"/small": []byte("{}"), "/huge": huge}
	return func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		_, _ = w.Write(bodies[r.URL.Path])
	}
}

func loads() []load {
	br := bombs("br", func(w io.Writer) io.WriteCloser {
		return brotli.NewWriterOptions(w, brotli.WriterOptions{Quality: 5, LGWin: 24})
	})
	zipped := bombs("gzip", func(w io.Writer) io.WriteCloser { return gzip.NewWriter(w) })
	stalled := posting(2000, "", 1_000_000, make([]byte, 900_000))
	heads := crowd{clients: 2000, line: "POST /small", rest: bytes.Repeat([]byte("A: b\r\n"), 10_000)}
	deaf := crowd{clients: 300, line: "POST /huge", rest: []byte("\r\n"), deaf: true}
	return []load{
		{"100 brotli bodies that inflate to 8 MB", []crowd{br}},
		{"100 gzip bodies that inflate to 8 MB", []crowd{zipped}},
		{"2,000 clients that stall after 900 KB", []crowd{stalled}},
		{"2,000 clients that stall in a head of 60 KB", []crowd{heads}},
		{"300 clients that do not read a response of 1 MB", []crowd{deaf}},
		{"All of these at once", []crowd{br, zipped, stalled, heads, deaf}},
	}
}

func (l load) measure(ctx context.Context, p proxy) error {
	if _, err := call(ctx, "http://"+p.address+"/small"); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, loadLasts)
	defer cancel()
	var (
		clients sync.WaitGroup
		mu      sync.Mutex
		answers = map[string]int{}
		refusal time.Duration
	)
	for _, c := range l.crowds {
		for range c.clients {
			clients.Go(func() {
				c.visit(ctx, p.address, func(answer string, took time.Duration) {
					mu.Lock()
					defer mu.Unlock()
					if answers[answer]++; answer == "503" {
						refusal = max(refusal, took)
					}
				})
			})
		}
	}
	var small []time.Duration
	failed := 0
	for ; ctx.Err() == nil; time.Sleep(50 * time.Millisecond) {
		took, err := call(context.WithoutCancel(ctx), "http://"+p.address+"/small")
		if small = append(small, took); err != nil {
			failed++
		}
	}
	clients.Wait()
	peak, err := p.peakMB()
	if err != nil {
		return err
	}
	fmt.Printf("| %s | %d MB | %s | %s | %d, of which %d failed; median %s, slowest %s |\n", l.name, peak, strings.Trim(fmt.Sprint(answers), "map[]"),
		refusal.Round(time.Millisecond), len(small), failed, median(small).Round(time.Millisecond), slices.Max(small).Round(time.Millisecond))
	if peak >= targetMB {
		return fmt.Errorf("%s: the proxy took %d MB, and the target is under %d", l.name, peak, targetMB)
	}
	return nil
}

// visit keeps its connection until ctx ends.
func (c crowd) visit(ctx context.Context, address string, report func(answer string, took time.Duration)) {
	start := time.Now()
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", address)
	if err != nil {
		report("unconnected", 0)
		return
	}
	context.AfterFunc(ctx, func() { _ = conn.Close() })
	if c.deaf {
		_ = conn.(*net.TCPConn).SetReadBuffer(4 << 10) // Or the kernel would take it all.
	}
	_, _ = fmt.Fprintf(conn, "%s HTTP/1.1\r\nHost: localhost\r\nIdempotency-Key: %s\r\n", c.line, semel.NewKey())
	parts := net.Buffers{c.rest}
	if before, after, found := bytes.Cut(c.rest, ownKey); found {
		parts = net.Buffers{before, []byte(semel.NewKey()), after}
	}
	go func() { _, _ = parts.WriteTo(conn) }() // A failure shows in the answer, which may come first.
	line, err := bufio.NewReaderSize(conn, 64).ReadString('\n')
	switch fields := strings.Fields(line); {
	case len(fields) > 1:
		report(fields[1], time.Since(start))
	case err != nil && ctx.Err() != nil:
		report("none", 0)
	default:
		report("broken", 0)
	}
}

// call makes a small request under a new key, which suits the proxy and the gateway.
func call(ctx context.Context, url string) (time.Duration, error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, url, bytes.NewReader(toolCall("write", []byte(semel.NewKey()), 0)))
	if err != nil {
		return 0, err
	}
	req.Header.Set(semel.HeaderKey, semel.NewKey())
	req.Close = true
	start := time.Now()
	resp, err := (&http.Client{Timeout: time.Minute}).Do(req)
	if err != nil {
		return time.Since(start), err
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	if resp.StatusCode != http.StatusOK || bytes.Contains(body, []byte("semel/problem")) {
		err = fmt.Errorf("%s answered %s", url, resp.Status)
	}
	return time.Since(start), err
}

func median(all []time.Duration) time.Duration { return slices.Sorted(slices.Values(all))[len(all)/2] }
