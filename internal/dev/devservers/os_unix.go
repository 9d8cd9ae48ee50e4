//go:build unix

package devservers

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/user"
	"strconv"
	"syscall"

	"github.com/semel/semel/internal/dev/process"
)

// serverAccount picks another user for root, whom Postgres refuses.
func serverAccount() (account, error) {
	if os.Geteuid() != 0 {
		return account{}, nil
	}
	for _, name := range []string{"postgres", "nobody"} {
		u, err := user.Lookup(name)
		if err != nil {
			continue
		}
		uid, badUID := strconv.ParseInt(u.Uid, 10, 64) // nobody is -2 on macOS
		gid, badGID := strconv.ParseInt(u.Gid, 10, 64)
		if badUID == nil && badGID == nil {
			return account{&process.User{Uid: uint32(uid), Gid: uint32(gid)}}, nil
		}
	}
	return account{}, errors.New("postgres does not run as root, and there is no user postgres or nobody")
}

func (a account) own(path string) error {
	if a.user == nil {
		return nil
	}
	return os.Chown(path, int(a.user.Uid), int(a.user.Gid))
}

// checkAccess fails if a parent of dir shuts the account out, as /root does.
func (a account) checkAccess(dir string) error {
	if a.user == nil {
		return nil
	}
	enter := process.Options{Path: "/bin/sh", Args: []string{"-c", `cd "$0"`, dir}, User: a.user}
	if _, err := process.Run(context.Background(), enter); err != nil {
		return fmt.Errorf("postgres does not run as root, and user %d cannot enter %s", a.user.Uid, dir)
	}
	return nil
}

func (l *local) requestStop(mode string) {
	signal := syscall.SIGQUIT
	if mode == "fast" {
		signal = syscall.SIGINT
	}
	_ = l.server.Signal(signal) // It fails only if the server has exited.
}

// reaperScript waits for the end of its input. Without a line before it, this
// process has died: the script stops the server and removes a temporary $0.
const reaperScript = `read -r _ && exit
{ read -r pid <"$0/data/postmaster.pid" && kill -QUIT "$pid"; } 2>/dev/null
for _ in 1 2 3 4 5 6 7 8 9 10; do [ -e "$0/data/postmaster.pid" ] && sleep 1; done
[ "$1" = true ] && { rm -rf "$0" || { sleep 2; rm -rf "$0"; }; }`

// startReaper arranges for the server in dir to be cleared away if this process
// is killed or panics. It is a safety net, so a failure to set it is no error.
// Package process cannot start it, since it has to outlive us.
func startReaper(dir string, temporary bool) (release func()) {
	cmd := exec.Command("/bin/sh", "-c", reaperScript, dir, strconv.FormatBool(temporary))
	cmd.Dir = "/"
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	input, err := cmd.StdinPipe()
	if err != nil || cmd.Start() != nil {
		return func() {}
	}
	return func() {
		_, _ = input.Write([]byte("\n"))
		_ = cmd.Wait()
	}
}
