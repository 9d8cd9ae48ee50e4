package main

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"time"
)

// settleTime lets a signal stop every thread, and the clock of file times move on.
const settleTime = 20 * time.Millisecond

func (n *node) backupDir() string { return n.Store + ".backup" }

// backUp is a snapshot of all the nodes' disks at one moment.
func (c *cluster) backUp() error {
	err := c.each(func(n *node) error { return n.process.Freeze() })
	time.Sleep(settleTime)
	if err == nil {
		err = c.each(func(n *node) error { return mirror(n.Store, n.backupDir()) })
	}
	return errors.Join(err, c.each(func(n *node) error { return n.process.Thaw() }))
}

func (c *cluster) restore(ctx context.Context) error {
	putBack := func(n *node) error { return mirror(n.backupDir(), n.Store) }
	if err := errors.Join(c.each((*node).kill), c.each(putBack), c.each((*node).start)); err != nil {
		return err
	}
	return c.awaitHealth(ctx)
}

// mirror makes one directory equal to another. It copies only the files that
// differ in size or time, so all of a run's backups cost about one copy of the store.
func mirror(from, to string) error {
	if err := os.MkdirAll(to, 0o700); err != nil {
		return err
	}
	wanted, err := list(from)
	if err != nil {
		return err
	}
	present, err := list(to)
	if err != nil {
		return err
	}
	for name := range present {
		if wanted[name] == nil {
			err = errors.Join(err, os.RemoveAll(filepath.Join(to, name)))
		}
	}
	for name, file := range wanted {
		source, target := filepath.Join(from, name), filepath.Join(to, name)
		switch {
		case file.IsDir():
			err = errors.Join(err, mirror(source, target))
		case !sameFile(file, present[name]):
			err = errors.Join(err, copyFile(source, target), os.Chtimes(target, time.Time{}, file.ModTime()))
		}
	}
	return err
}

func sameFile(a, b fs.FileInfo) bool {
	return b != nil && a.Size() == b.Size() && a.ModTime().Equal(b.ModTime())
}

func list(dir string) (map[string]fs.FileInfo, error) {
	entries, err := os.ReadDir(dir)
	if err != nil {
		return nil, err
	}
	files := map[string]fs.FileInfo{}
	for _, entry := range entries {
		if files[entry.Name()], err = entry.Info(); err != nil {
			return nil, err
		}
	}
	return files, nil
}

func copyFile(source, target string) error {
	in, err := os.Open(source)
	if err != nil {
		return err
	}
	defer in.Close()
	out, err := os.Create(target)
	if err != nil {
		return err
	}
	_, err = io.Copy(out, in)
	return errors.Join(err, out.Close())
}
