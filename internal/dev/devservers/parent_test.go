//go:build unix

package devservers

import (
	"bufio"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
)

func TestPostgresIgnoresCtrlCAndDiesWithItsParent(t *testing.T) {
	t.Parallel()
	installed(t)
	tmp := openTempDir(t)
	parent := exec.CommandContext(t.Context(), os.Args[0])
	parent.Env = append(os.Environ(), envParent+"=1", "TMPDIR="+tmp)
	parent.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	parent.Stderr = os.Stderr
	_, err := parent.StdinPipe()
	must(t, err)
	output, err := parent.StdoutPipe()
	must(t, err)
	must(t, parent.Start())
	url, err := bufio.NewReader(output).ReadString('\n')
	must(t, err)
	url = strings.TrimSpace(url)

	// A terminal signals the whole foreground group. Were Postgres in it, this
	// would freeze it; were the reaper, the next would kill that.
	must(t, syscall.Kill(-parent.Process.Pid, syscall.SIGSTOP))
	wantTrue(t, url+"&connect_timeout=60", "SELECT true")
	must(t, syscall.Kill(-parent.Process.Pid, syscall.SIGKILL))
	wantError(t, parent.Wait(), "killed")

	eventually(t, "the server and its files to go", func() bool {
		entries, err := os.ReadDir(tmp)
		return err == nil && len(entries) == 0 && len(processesIn(tmp)) == 0
	})
}
