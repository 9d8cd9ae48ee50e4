package main

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"time"
)

// `semel dev` leaves each of its URLs in a file that is named after the variable, and that
// only its user can read. The examples look there too.
func devURLFile(variable string) (string, error) {
	config, err := os.UserConfigDir()
	return filepath.Join(config, "semel", "dev", variable), err
}

// devURL is empty if no `semel dev` is running.
func devURL(variable string) string {
	file, err := devURLFile(variable)
	if err != nil {
		return ""
	}
	content, _ := os.ReadFile(file)
	return string(content)
}

// publishDevURLs writes the files. withdraw removes those that no later `semel dev` has taken over.
func publishDevURLs(urls map[string]string) (withdraw func(), err error) {
	withdraw = func() {
		for variable, value := range urls {
			if file, _ := devURLFile(variable); devURL(variable) == value {
				_ = os.Remove(file) // One that stays only leads to a closed port.
			}
		}
	}
	for variable, value := range urls {
		file, err := devURLFile(variable)
		if err == nil {
			err = writePrivately(file, value)
		}
		if err != nil {
			return withdraw, err
		}
	}
	return withdraw, nil
}

// anotherDevAnswers reports whether the files lead to a server that is running.
func anotherDevAnswers(ctx context.Context) bool {
	address, err := url.Parse(devURL("NATS_URL"))
	if err != nil || address.Host == "" {
		return false
	}
	conn, err := (&net.Dialer{Timeout: time.Second}).DialContext(ctx, "tcp", address.Host)
	if err == nil {
		_ = conn.Close()
	}
	return err == nil
}

var secretForm = regexp.MustCompile(`^[A-Z2-7]{26,}$`)

// devSecret is new for each start, unless the data is kept in a directory: programs
// that were given its URLs must get in again after a restart.
func devSecret(dir string) (string, error) {
	if dir == "" {
		return rand.Text(), nil
	}
	file := filepath.Join(dir, "secret")
	kept, err := os.ReadFile(file)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		secret := rand.Text()
		if err := os.MkdirAll(dir, 0o755); err != nil { // Under root, Postgres enters it as another user.
			return "", err
		}
		return secret, writePrivately(file, secret)
	case err == nil && !secretForm.Match(kept):
		err = fmt.Errorf("%s is damaged; remove it to get a new secret", file)
	}
	return string(kept), err
}

// writePrivately replaces a file, so that neither its old mode nor a link in its place counts.
func writePrivately(file, content string) error {
	if err := os.MkdirAll(filepath.Dir(file), 0o700); err != nil {
		return err
	}
	temporary, err := os.CreateTemp(filepath.Dir(file), ".new-")
	if err != nil {
		return err
	}
	_, err = temporary.WriteString(content)
	if err := errors.Join(err, temporary.Close()); err != nil {
		return errors.Join(err, os.Remove(temporary.Name()))
	}
	return os.Rename(temporary.Name(), file)
}
