package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"github.com/spf13/cobra"

	"github.com/semel/semel"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/broker"
	"github.com/semel/semel/internal/kit/text"
	"github.com/semel/semel/internal/message"
	"github.com/semel/semel/outbox"
)

// submitter is the submit command's flags.
type submitter struct {
	servers        *servers
	key, scope     string
	file, keyField string
	wait, raw      bool
	timeout        time.Duration
	expires        expiryFlag
}

// expiryFlag is a time that is given as such, or as how long from now.
type expiryFlag struct{ time.Time }

func (f *expiryFlag) Set(value string) error {
	if from, err := time.ParseDuration(value); err == nil && from > 0 {
		f.Time = time.Now().Add(from)
		return nil
	}
	at, _, err := message.Expiry(map[string][]string{semel.HeaderExpires: {value}})
	if err != nil || at.IsZero() {
		return errors.New("give a time in RFC 3339, such as 2030-01-31T17:00:00Z, or a length above zero, such as 10m")
	}
	f.Time = at
	return nil
}

func (*expiryFlag) String() string { return "" }
func (*expiryFlag) Type() string   { return "time" }

func submitCommand(s *servers) *cobra.Command {
	c := &submitter{servers: s}
	cmd := &cobra.Command{
		Use:   "submit {SUBJECT PAYLOAD | [SUBJECT] --file FILE}",
		Short: "Publish one task, or a JSON Lines file of tasks",
		Long: `Publish one task, or a JSON Lines file of tasks. A PAYLOAD or FILE of - is
standard input.

Each line of a file is {"subject":…,"key":…,"scope":…,"payload":…}, where SUBJECT
and --scope stand in for what is left out. With --key-field each line is just a
payload. The whole file is checked before anything is sent. It may have 64 MiB.`,
		Example: `  semel submit tasks.orders.place --key o1 --wait '{"order_id":"o1","sku":"a","quantity":1,"cents":100}'
  semel submit tasks.orders.place --file orders.jsonl --key-field order_id`,
		Args: cobra.MaximumNArgs(2),
		RunE: func(cmd *cobra.Command, args []string) error {
			fromFile := cmd.Flags().Changed("file")
			switch {
			case c.timeout <= 0:
				return &exitError{exitUsage, errors.New("--timeout must be above zero")}
			case fromFile && len(args) == 2:
				return &exitError{exitUsage, errors.New("give a payload or --file, not both")}
			case fromFile:
				return c.many(cmd, strings.Join(args, ""))
			case len(args) < 2:
				return &exitError{exitUsage, errors.New("give a subject and a payload, or --file")}
			case c.keyField != "":
				return &exitError{exitUsage, errors.New("--key-field needs --file; for one task use --key")}
			}
			return c.one(cmd, args[0], args[1])
		},
	}
	flags := cmd.Flags()
	flags.StringVar(&c.key, "key", "", "the task's key; send the same one when you try again (default: a random key)")
	flags.StringVar(&c.scope, "scope", "", "the tenant")
	flags.Var(&c.expires, "expires", "never run a task that has not begun by this time: in RFC 3339, or from now, as in 10m")
	flags.BoolVar(&c.wait, "wait", false, "wait for the result and print it")
	flags.BoolVar(&c.raw, "raw", false, "send a payload that is not JSON")
	flags.DurationVar(&c.timeout, "timeout", 30*time.Second, "how long to wait for each task to be stored, or for the result")
	flags.StringVarP(&c.file, "file", "f", "", "a JSON Lines `file` of tasks")
	flags.StringVar(&c.keyField, "key-field", "", "take each line as a payload, with its key in the member of this `name`")
	for _, single := range []string{"key", "wait", "raw"} {
		cmd.MarkFlagsMutuallyExclusive("file", single)
	}
	return cmd
}

func (c *submitter) one(cmd *cobra.Command, subject, payload string) (err error) {
	task := submission{subject: subject, key: c.key, scope: c.scope, payload: []byte(payload)}
	// An empty --key is likely an unset variable, and is refused below.
	if !cmd.Flags().Changed("key") {
		task.key = semel.NewKey()
	}
	if payload == "-" {
		if task.payload, err = readSubmitInput(cmd.Context(), cmd.InOrStdin()); err != nil {
			return err
		}
	}
	if !c.raw {
		if task.payload, err = submitPayload(task.payload); err != nil {
			return fmt.Errorf("the payload: %w (--raw sends it as it is)", err)
		}
	}
	if err := task.check(); err != nil {
		return err
	}
	js, err := c.servers.jetStream()
	if err != nil {
		return err
	}
	defer js.Conn().Close()
	ctx, cancel := context.WithTimeout(semel.WithScope(cmd.Context(), task.scope), c.timeout)
	defer cancel()
	if err := newSubmitRoutes(js).check(ctx, task); err != nil {
		return err
	}

	line := "Submitted 1 task, with key " + task.key + "."
	if c.wait {
		var result []byte
		result, err = consumer.SubmitAndWait[[]byte](ctx, js, task.subject, task.key, task.payload, outbox.Expires(c.expires.Time))
		line = string(result)
	} else {
		err = consumer.Submit(ctx, js, task.subject, task.key, task.payload, outbox.Expires(c.expires.Time))
	}
	switch class, _ := semel.Classify(err); {
	case class == semel.ClassPermanent, errors.Is(err, semel.ErrConflict), errors.Is(err, semel.ErrParked), errors.Is(err, semel.ErrGivenUp),
		errors.Is(err, semel.ErrErased):
		return err
	case err != nil:
		return fmt.Errorf("%w\nThe task may be stored, and may still run. It is safe to submit it again with --key %q.", err, task.key) //nolint:staticcheck // Sentences for a person.
	}
	if isTerminal(cmd.OutOrStdout()) {
		line = text.Safe(line)
	}
	_, err = fmt.Fprintln(cmd.OutOrStdout(), line)
	return err
}

func (c *submitter) many(cmd *cobra.Command, subject string) error {
	in := cmd.InOrStdin()
	if c.keyField != "" && subject == "" {
		return &exitError{exitUsage, errors.New("--key-field needs a subject")}
	}
	if c.file != "-" {
		file, err := os.Open(c.file)
		if err != nil {
			return err
		}
		defer file.Close()
		in = file
	}
	data, err := readSubmitInput(cmd.Context(), in)
	if err != nil {
		return fmt.Errorf("nothing was sent: %w", err)
	}
	tasks, err := parseSubmissions(data, submission{subject: subject, scope: c.scope}, c.keyField)
	if err != nil {
		return fmt.Errorf("nothing was sent:\n%w", err)
	}
	js, err := c.servers.jetStream()
	if err != nil {
		return fmt.Errorf("nothing was sent: %w", err)
	}
	defer js.Conn().Close()

	routes := newSubmitRoutes(js)
	if at, err := c.each(cmd.Context(), tasks, routes.check); err != nil {
		return fmt.Errorf("nothing was sent:\nline %d: %w", tasks[at].line, err)
	}
	// One at a time, so that the stream has the file's order and a failure has one place.
	at, err := c.each(cmd.Context(), tasks, func(ctx context.Context, task submission) error {
		return consumer.Submit(semel.WithScope(ctx, task.scope), js, task.subject, task.key, task.payload, outbox.Expires(c.expires.Time))
	})
	if err != nil {
		return fmt.Errorf("line %d: %w\nSent %d of %d tasks: those before line %[1]d. That line may be stored too, and later ones were not sent.\n"+ //nolint:staticcheck // Sentences for a person.
			"It is safe to submit the whole file again, since every task keeps its key.", tasks[at].line, err, at, len(tasks))
	}
	noun := "tasks"
	if len(tasks) == 1 {
		noun = "task"
	}
	_, err = fmt.Fprintf(cmd.OutOrStdout(), "Submitted %d %s.\n", len(tasks), noun)
	return err
}

// each stops at the first error, and returns its task's index.
func (c *submitter) each(ctx context.Context, tasks []submission, step func(context.Context, submission) error) (int, error) {
	for i, task := range tasks {
		if err := ctx.Err(); err != nil {
			return i, err
		}
		ctx, cancel := context.WithTimeout(ctx, c.timeout)
		err := step(ctx, task)
		cancel()
		if err != nil {
			return i, err
		}
	}
	return len(tasks), nil
}

// submitRoutes asks the broker whether it would take a task.
type submitRoutes struct {
	js     jetstream.JetStream
	limits map[string]int // the largest message, by subject
}

func newSubmitRoutes(js jetstream.JetStream) *submitRoutes {
	return &submitRoutes{js: js, limits: map[string]int{}}
}

func (r *submitRoutes) check(ctx context.Context, task submission) error {
	// No less than consumer.Submit allows for its headers. Quoting may double a key.
	const headerRoom = 576
	limit, known := r.limits[task.subject]
	if !known {
		name, err := r.js.StreamNameBySubject(ctx, task.subject)
		if errors.Is(err, jetstream.ErrStreamNotFound) {
			return fmt.Errorf("no stream takes the subject %s", task.subject)
		}
		var stream jetstream.Stream
		if err == nil {
			stream, err = r.js.Stream(ctx, name)
		}
		if err != nil {
			return fmt.Errorf("find the stream of %s: %w", task.subject, err)
		}
		if err := checkHeard(ctx, stream, task.subject); err != nil {
			return err
		}
		limit = int(r.js.Conn().MaxPayload())
		limit = min(limit, cmp.Or(max(0, int(stream.CachedInfo().Config.MaxMsgSize)), limit))
		r.limits[task.subject] = limit
	}
	if size := len(task.payload) + 2*(len(task.key)+len(task.scope)) + headerRoom; size > limit {
		return fmt.Errorf("the task needs %d bytes with its headers, and the broker's limit is %d", size, limit)
	}
	return nil
}

// checkHeard refuses a subject whose tasks an interest stream would ack and drop.
func checkHeard(ctx context.Context, stream jetstream.Stream, subject string) error {
	config := &stream.CachedInfo().Config
	if config.Retention != jetstream.InterestPolicy {
		return nil
	}
	filters, err := broker.Listeners(ctx, stream)
	switch {
	case err != nil:
		return fmt.Errorf("stream %s has interest retention, and its consumers could not be listed; allow $JS.API.CONSUMER.LIST for it: %w", config.Name, err)
	case !broker.Heard(config, filters, subject):
		return fmt.Errorf("stream %s has interest retention and no consumer for %s, so it would drop the task; start its worker first", config.Name, subject)
	}
	return nil
}

func isTerminal(w io.Writer) bool {
	file, ok := w.(*os.File)
	if !ok {
		return false
	}
	info, err := file.Stat()
	return err == nil && info.Mode()&os.ModeCharDevice != 0
}
