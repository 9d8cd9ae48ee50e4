package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/canon"
	"github.com/semel/semel/internal/kit/text"
	"github.com/semel/semel/internal/message/subject"
)

const (
	// maxSubmitInput bounds memory: all input is held, to be checked before any is sent.
	maxSubmitInput = 64 << 20
	// maxSubmitErrors is how many bad lines are reported.
	maxSubmitErrors = 10
)

// submission is a task that is yet to be sent.
type submission struct {
	line                int
	subject, key, scope string
	payload             []byte
}

func (t submission) check() error {
	if t.subject == "" {
		return errors.New(`no subject: give "subject" on each line, or a subject on the command line`)
	}
	if err := subject.Check(t.subject); err != nil {
		return err
	}
	return semel.Identity{Key: t.key, Scope: t.scope}.Validate()
}

// readSubmitInput gives up when ctx ends, since a read of a terminal or a pipe
// cannot be interrupted.
func readSubmitInput(ctx context.Context, in io.Reader) ([]byte, error) {
	var data []byte
	done := make(chan error, 1)
	go func() {
		var err error
		data, err = io.ReadAll(io.LimitReader(in, maxSubmitInput+1))
		done <- err
	}()
	select {
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	case err := <-done:
		if len(data) > maxSubmitInput {
			return nil, fmt.Errorf("the input is over the limit of %d MiB; split it", maxSubmitInput>>20)
		}
		return data, err
	}
}

// submitText returns UTF-8 with no byte order mark. Windows PowerShell
// redirects as UTF-16, with one.
func submitText(data []byte) ([]byte, error) {
	data, _, err := transform.Bytes(unicode.BOMOverride(transform.Nop), data)
	return data, err
}

// submitPayload checks one JSON value as a worker will.
func submitPayload(data []byte) ([]byte, error) {
	data, err := submitText(data)
	if err == nil {
		_, err = canon.JSON(data)
	}
	return bytes.TrimSpace(data), err
}

// parseSubmissions reads JSON Lines. Each task starts as a copy of defaults.
func parseSubmissions(data []byte, defaults submission, keyField string) ([]submission, error) {
	data, err := submitText(data)
	if err != nil {
		return nil, err
	}
	// JSON has no bare CR or LF inside a string, so either ends a line.
	data = bytes.ReplaceAll(bytes.ReplaceAll(data, []byte("\r\n"), []byte("\n")), []byte("\r"), []byte("\n"))
	var tasks []submission
	var errs []error
	for line := range bytes.Lines(data) {
		defaults.line++
		// Files that were joined with cat have a byte order mark at each seam.
		if line = bytes.TrimSpace(canon.TrimBOM(line)); len(line) == 0 {
			continue
		}
		if len(tasks)+len(errs) == 0 && (line[0] == '[' || string(line) == "{") {
			return nil, fmt.Errorf("line %d: this is a JSON array or indented JSON, and each task must be one object on one line; "+
				"`jq -c '.[]'` converts an array, and `jq -c .` objects", defaults.line)
		}
		task := defaults
		if err := task.parse(line, keyField); err == nil {
			tasks = append(tasks, task)
		} else if errs = append(errs, fmt.Errorf("line %d: %w", task.line, err)); len(errs) == maxSubmitErrors {
			errs = append(errs, errors.New("later lines were not checked"))
			break
		}
	}
	if len(tasks)+len(errs) == 0 {
		return nil, errors.New("the input holds no task")
	}
	return tasks, errors.Join(errs...)
}

func (t *submission) parse(line []byte, keyField string) error {
	members, err := submitMembers(line)
	if err != nil {
		return err
	}
	if keyField == "" {
		keyField, err = "key", t.parseEnvelope(members)
	} else {
		t.payload = line
	}
	if err != nil {
		return err
	}
	key, ok := members[keyField]
	if !ok {
		return fmt.Errorf("no %q: each task needs a key, so that the file is safe to send again", keyField)
	}
	if t.key, err = submitName(keyField, key); err != nil {
		return err
	}
	return t.check()
}

// submitMembers splits a line's object. It refuses a repeated name, of which
// json.Unmarshal would take the last without a word.
func submitMembers(line []byte) (map[string]json.RawMessage, error) {
	if _, err := canon.JSON(line); err != nil {
		return nil, err
	}
	decoder := json.NewDecoder(bytes.NewReader(line))
	if open, err := decoder.Token(); err != nil || open != json.Delim('{') {
		return nil, errors.New("not a JSON object")
	}
	members := map[string]json.RawMessage{}
	for decoder.More() {
		token, err := decoder.Token()
		name, _ := token.(string)
		var value json.RawMessage
		if err := errors.Join(err, decoder.Decode(&value)); err != nil {
			return nil, err
		}
		if members[name] != nil {
			return nil, fmt.Errorf("%q is given twice", text.Clip(name, 40))
		}
		members[name] = value
	}
	return members, nil
}

func (t *submission) parseEnvelope(members map[string]json.RawMessage) (err error) {
	for _, name := range slices.Sorted(maps.Keys(members)) {
		switch value := members[name]; name {
		case "key":
		case "payload":
			t.payload = value
		case "subject":
			t.subject, err = submitName(name, value)
		case "scope":
			t.scope, err = submitName(name, value)
		default:
			// To skip it could send a task with a misspelt scope to the wrong tenant.
			err = fmt.Errorf("unknown member %q: a line has subject, key, scope and payload, or is itself the payload with --key-field", text.Clip(name, 40))
		}
		if err != nil {
			return err
		}
	}
	if t.payload == nil {
		return errors.New(`no "payload"`)
	}
	return nil
}

// submitName reads a string, or a whole number in plain digits. 1e3 and 1.0 are
// refused, and so is padding: another spelling of one id would be another key.
func submitName(member string, value json.RawMessage) (name string, err error) {
	switch {
	case value[0] == '"':
		if err = json.Unmarshal(value, &name); err == nil && strings.TrimSpace(name) != name {
			err = fmt.Errorf("%q is %q; remove the white space around it", member, text.Clip(name, 40))
		}
		return name, err
	case strings.Trim(string(value), "0123456789") == "":
		return string(value), nil
	}
	return "", fmt.Errorf("%q is %s; it must be a string or plain digits", member, text.Clip(string(value), 40))
}
