//go:build unix

package devservers

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/user"
	"strconv"
	"syscall"
)

// account is who runs the server. The zero value is the current user.
type account struct {
	credential *syscall.Credential
}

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
			return account{&syscall.Credential{Uid: uint32(uid), Gid: uint32(gid)}}, nil
		}
	}
	return account{}, errors.New("postgres does not run as root, and there is no user postgres or nobody")
}

func (a account) own(path string) error {
	if a.credential == nil {
		return nil
	}
	return os.Chown(path, int(a.credential.Uid), int(a.credential.Gid))
}

// checkAccess fails if a parent of dir shuts the account out, as /root does.
func (a account) checkAccess(dir string) error {
	if a.credential == nil {
		return nil
	}
	cmd := exec.Command("/bin/sh", "-c", `cd "$0"`, dir)
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: a.credential}
	if cmd.Run() != nil {
		return fmt.Errorf("postgres does not run as root, and user %d cannot enter %s", a.credential.Uid, dir)
	}
	return nil
}

// processAttributes gives the child its own process group, so that Ctrl-C
// reaches only us and we choose the order of the shutdown.
func (a account) processAttributes() *syscall.SysProcAttr {
	attributes := &syscall.SysProcAttr{Setpgid: true, Credential: a.credential}
	quitWithParent(attributes)
	return attributes
}

func (l *local) requestStop(mode string) {
	signal := syscall.SIGQUIT
	if mode == "fast" {
		signal = syscall.SIGINT
	}
	_ = l.server.process.Signal(signal) // It fails only if the server has exited.
}

// interrupt lets the child and its children free their shared memory.
func (c *child) interrupt() { _ = syscall.Kill(-c.pid, syscall.SIGTERM) }

func (c *child) kill() {
	_ = syscall.Kill(-c.pid, syscall.SIGKILL)
	<-c.done
}

// reaperScript waits for the end of its input. Without a line before it, this
// process has died: the script stops the server and removes a temporary $0.
const reaperScript = `read -r _ && exit
{ read -r pid <"$0/data/postmaster.pid" && kill -QUIT "$pid"; } 2>/dev/null
for _ in 1 2 3 4 5 6 7 8 9 10; do [ -e "$0/data/postmaster.pid" ] && sleep 1; done
[ "$1" = true ] && { rm -rf "$0" || { sleep 2; rm -rf "$0"; }; }`

// startReaper arranges for the server in dir to be cleared away if this process
// is killed or panics. It is a safety net, so a failure to set it is no error.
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
