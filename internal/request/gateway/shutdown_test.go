//go:build unix

package gateway_test

import (
	"fmt"
	"io"
	"net"
	"os"
	"runtime"
	"strings"
	"syscall"
	"testing"

	"github.com/semel/semel/internal/testing/testenv"
)

func TestAServerThatIgnoresTheEndOfItsInputEndsWithTheGateway(t *testing.T) {
	t.Parallel()
	endings := map[string]func(peer){
		"a client's steps": func(p peer) { _, _ = p.in.Close(), p.Process.Signal(syscall.SIGTERM) },
	}
	if runtime.GOOS == "linux" {
		endings["SIGKILL"] = func(p peer) { _ = p.Process.Kill() }
	}
	for name, end := range endings {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r, pipe := newRig(t, overStdio, "tools: {write: {policy: write}}"), t.TempDir()+"/pipe"
			must(t, syscall.Mkfifo(pipe, 0o600))
			// It holds the pipe open for as long as it lives, and never answers its call.
			const stubborn = `trap '' TERM; exec 3>"$0"; read call; echo '{"jsonrpc":"2.0","method":"busy"}'; exec /bin/sleep 600`
			p := startPeer(t, r.env.Environ(), append(append([]string{semelProgram(t)}, r.flags...), "--", "/bin/sh", "-c", stubborn, pipe)...)
			alive, err := os.Open(pipe)
			must(t, err)
			defer alive.Close()
			p.send(t, callBody(1, `{}`))
			p.receive(t)

			end(p)
			ended := make(chan error, 1)
			go func() { _, err := io.ReadAll(alive); ended <- err }()
			must(t, testenv.Receive(t, "the server's end", ended))
		})
	}
}

func TestAClientThatDoesNotReadDoesNotKeepTheGatewayFromEnding(t *testing.T) {
	onWires(t, twoWires, "tools: {write: {policy: read}}", func(t *testing.T, r *rig) {
		if r.transport == "http" {
			r.intercept = endless(func() {})
			gateway, url := listen(t, r.env.Environ(), append(r.flags, "--upstream", r.address)...)
			unread(t, url, callBody(1, `{}`))
			must(t, gateway.Signal(syscall.SIGTERM))
			testenv.Wait(t, gateway)
			return
		}
		p := r.startScripted(true, func(conn net.Conn) {
			for err := error(nil); err == nil; {
				_, err = fmt.Fprintf(conn, `{"jsonrpc":"2.0","method":"%s"}`+"\n", strings.Repeat("x", 1<<20))
			}
		})
		p.receive(t)
		p.send(t, `{"jsonrpc":"2.0","id":1,"method":"tools/call"}`)
		must(t, p.Process.Signal(syscall.SIGTERM))
		ended := make(chan error, 1)
		go func() { _, err := p.Process.Wait(); ended <- err }()
		must(t, testenv.Receive(t, "the gateway's end", ended))
	})
}
