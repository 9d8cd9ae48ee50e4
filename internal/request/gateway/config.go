package gateway

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"regexp"
	"slices"
	"strings"
	"time"

	"go.yaml.in/yaml/v3"

	"github.com/semel/semel"
)

const (
	defaultTimeout = 15 * time.Minute
	defaultSettle  = time.Minute
	defaultWindow  = 24 * time.Hour
	maxTimeout     = 24 * time.Hour
	// retention is how long a settled call is kept, and so the longest window.
	retention = 7 * 24 * time.Hour
	maxFile   = 1 << 20
)

// Rules is the configuration file, which docs/mcp.md describes. The zero value
// is the gateway's behaviour with no file.
type Rules struct {
	principal   string
	credentials []string
	timeout     time.Duration
	tools       map[string]rule
}

// policy says what becomes of a call with no key that equals one which was answered.
type policy string

const (
	policyRead   policy = "read"   // nothing is recorded
	policyWrite  policy = "write"  // it is passed on
	policyReplay policy = "replay" // within the window, it gets the earlier answer
	policyHold   policy = "hold"   // within the window, it waits for a person
)

// rule is the settings of one tool. With no policy, its annotation decides.
type rule struct {
	policy          policy
	window, timeout time.Duration
	arguments       []string
	// keyArgument is filled in by the gateway, and keyFrom is read by it.
	keyArgument, keyFrom string
	lookup               *lookup
}

func (r rule) marked() bool { return r.policy == policyReplay || r.policy == policyHold }

// lookup is a tool that says whether a call took effect.
type lookup struct {
	tool         string
	arguments    object
	done, absent *regexp.Regexp
	settle       time.Duration
}

func (r Rules) of(tool string) rule {
	found := r.tools[tool]
	found.timeout = cmp.Or(found.timeout, r.timeout, defaultTimeout)
	found.window = cmp.Or(found.window, defaultWindow)
	return found
}

// ReadRules reads a configuration file. An error names the line of the mistake.
func ReadRules(path string) (Rules, error) {
	file, err := os.Open(path)
	if err != nil {
		return Rules{}, err
	}
	defer file.Close()
	data, err := io.ReadAll(io.LimitReader(file, maxFile+1))
	if err != nil {
		return Rules{}, err
	}
	if len(data) > maxFile {
		return Rules{}, fmt.Errorf("%s is over the limit of %d bytes", path, maxFile)
	}
	rules, err := parseRules(data)
	if err != nil {
		return Rules{}, fmt.Errorf("%s: %w", path, err)
	}
	return rules, nil
}

func parseRules(data []byte) (rules Rules, err error) {
	var document, second yaml.Node
	decoder := yaml.NewDecoder(bytes.NewReader(data))
	switch err := decoder.Decode(&document); {
	case errors.Is(err, io.EOF):
		return rules, nil
	case err != nil:
		return rules, syntaxError(err)
	}
	switch err := decoder.Decode(&second); {
	case err == nil && second.Content[0].Tag != "!!null":
		return rules, mistake(&second, "a second document begins; the file may have only one")
	case err != nil && !errors.Is(err, io.EOF):
		return rules, syntaxError(err)
	}
	rules.tools = map[string]rule{}
	err = readSettings(document.Content[0], settings{
		"principal": func(value *yaml.Node) error {
			if err := (semel.Identity{Key: "-", Scope: value.Value}).Validate(); err != nil {
				return mistake(value, "the principal is an %v", err)
			}
			return readText(&rules.principal)(value)
		},
		"credentials": readList(&rules.credentials),
		"timeout":     readDuration(&rules.timeout, maxTimeout),
		"tools": func(tools *yaml.Node) error {
			return eachEntry(tools, func(name, value *yaml.Node) (err error) {
				rules.tools[name.Value], err = readRule(value)
				return err
			})
		},
	})
	if err == nil && rules.principal != "" && len(rules.credentials) > 0 {
		err = mistake(document.Content[0], "give either principal or credentials, since a principal stands in for all credentials")
	}
	return rules, err
}

// syntaxError adds the line that the parser leaves out when it is the first.
func syntaxError(err error) error {
	message := strings.TrimPrefix(err.Error(), "yaml: ")
	if !strings.HasPrefix(message, "line ") {
		message = "line 1 or later: " + message
	}
	return errors.New(message)
}

func readRule(node *yaml.Node) (r rule, err error) {
	err = readSettings(node, settings{
		"policy": func(value *yaml.Node) error {
			r.policy = policy(value.Value)
			if !slices.Contains([]policy{policyRead, policyWrite, policyReplay, policyHold}, r.policy) {
				return mistake(value, "the policy is %q; use read, write, replay or hold", value.Value)
			}
			return nil
		},
		"window":       readDuration(&r.window, retention),
		"timeout":      readDuration(&r.timeout, maxTimeout),
		"arguments":    readList(&r.arguments),
		"key_argument": readText(&r.keyArgument),
		"key_from":     readText(&r.keyFrom),
		"lookup": func(value *yaml.Node) (err error) {
			r.lookup, err = readLookup(value)
			return err
		},
	})
	guardsWrites := r.arguments != nil || r.keyArgument != "" || r.keyFrom != "" || r.lookup != nil
	switch {
	case err != nil:
		return r, err
	case r.window != 0 && !r.marked():
		return r, mistake(node, "a window needs the policy replay or hold")
	case r.policy == policyRead && guardsWrites:
		return r, mistake(node, "a tool with the policy read is passed on, and takes no arguments, key or lookup")
	case r.keyArgument != "" && slices.Contains(r.arguments, r.keyArgument):
		return r, mistake(node, "%s is the key_argument, so it cannot be among the arguments that make two calls equal", r.keyArgument)
	case r.policy == "" && guardsWrites:
		r.policy = policyWrite
	}
	return r, nil
}

func readLookup(node *yaml.Node) (*lookup, error) {
	l := &lookup{arguments: object{}, settle: defaultSettle}
	err := readSettings(node, settings{
		"tool":   readText(&l.tool),
		"done":   readPattern(&l.done),
		"absent": readPattern(&l.absent),
		"settle": readDuration(&l.settle, maxTimeout),
		"arguments": func(arguments *yaml.Node) error {
			return eachEntry(arguments, func(name, value *yaml.Node) (err error) {
				var decoded any
				if err = value.Decode(&decoded); err == nil {
					l.arguments[name.Value], err = json.Marshal(decoded)
				}
				if err != nil {
					return mistake(value, "%s has no form in JSON", name.Value)
				}
				return nil
			})
		},
	})
	if err == nil && (l.tool == "" || l.done == nil) {
		err = mistake(node, "a lookup needs a tool, and a pattern for done")
	}
	return l, err
}
