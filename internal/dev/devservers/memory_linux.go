package devservers

import "syscall"

// memoryDirs names a file system in memory, if it has room for many servers. A
// container's has not, by default.
func memoryDirs() []string {
	const dir, room = "/dev/shm", 2 << 30
	var stat syscall.Statfs_t
	if syscall.Statfs(dir, &stat) != nil || stat.Bavail*uint64(stat.Bsize) < room {
		return nil
	}
	return []string{dir}
}
