package gateway

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"go.yaml.in/yaml/v3"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/canon"
)

// These are the shape of the file. A value stays a node, which has its line and tells an empty
// setting from an absent one: an empty `credentials:` must not make all callers one principal.
type (
	fileSettings struct {
		Principal, Credentials, Timeout yaml.Node
		Tools                           map[string]toolSettings
	}
	toolSettings struct {
		Policy, Window, Timeout, Arguments yaml.Node
		KeyArgument                        yaml.Node `yaml:"key_argument"`
		KeyFrom                            yaml.Node `yaml:"key_from"`
		Lookup                             *lookupSettings
	}
	lookupSettings struct {
		Tool, Done, Absent, Settle yaml.Node
		Arguments                  map[string]yaml.Node
	}
)

func parseRules(data []byte) (Rules, error) {
	var file fileSettings
	decoder := yaml.NewDecoder(bytes.NewReader(jsonAsYAML(data)))
	decoder.KnownFields(true)
	if err := decoder.Decode(&file); err != nil && !errors.Is(err, io.EOF) {
		return Rules{}, err
	}
	var second yaml.Node
	if err := decoder.Decode(&second); err != nil && !errors.Is(err, io.EOF) {
		return Rules{}, err
	}

	var c checker
	if !second.IsZero() && second.Content[0].Tag != "!!null" {
		c.refuse(second, "a second document begins; the file may have only one")
	}
	rules := Rules{
		principal: c.text(file.Principal), credentials: c.list(file.Credentials),
		timeout: c.duration(file.Timeout, maxTimeout), tools: map[string]rule{},
	}
	if err := (semel.Identity{Key: "-", Scope: rules.principal}).Validate(); err != nil {
		c.refuse(file.Principal, "the principal is an %v", err)
	}
	if rules.principal != "" && len(rules.credentials) > 0 {
		c.refuse(file.Principal, "give either principal or credentials, since a principal stands in for all credentials")
	}
	for _, name := range slices.Sorted(maps.Keys(file.Tools)) {
		rules.tools[name] = c.rule(name, file.Tools[name])
	}
	return rules, c.err
}

var jsonString = regexp.MustCompile(`"(?:[^"\\]|\\.)*"(\s*:)?|\t`)

// jsonAsYAML rewrites what JSON allows and the YAML parser does not, and keeps each
// value on its line: some escapes, tabs, and a line break before a colon.
func jsonAsYAML(data []byte) []byte {
	if !json.Valid(canon.TrimBOM(data)) {
		return data
	}
	return jsonString.ReplaceAllFunc(data, func(token []byte) []byte {
		end := bytes.LastIndexByte(token, '"') + 1
		var value string
		if json.Unmarshal(token[:end], &value) != nil {
			return []byte(" ")
		}
		quoted := strconv.QuoteToASCII(value)
		if end < len(token) {
			quoted += ": " + strings.Repeat("\n ", bytes.Count(token, []byte("\n")))
		}
		return []byte(quoted)
	})
}

// checker reads values, and keeps the first mistake. An absent setting reads as zero.
type checker struct{ err error }

func (c *checker) refuse(at yaml.Node, format string, args ...any) {
	c.err = cmp.Or(c.err, fmt.Errorf("line %d: %s", at.Line, fmt.Sprintf(format, args...)))
}

func (c *checker) rule(name string, s toolSettings) rule {
	r := rule{
		policy: policy(c.text(s.Policy)), window: c.duration(s.Window, retention), timeout: c.duration(s.Timeout, maxTimeout),
		arguments: c.list(s.Arguments), keyArgument: c.text(s.KeyArgument), keyFrom: c.text(s.KeyFrom),
	}
	if s.Lookup != nil {
		r.lookup = c.lookup(name, s.Lookup)
	}
	guardsWrites := r.arguments != nil || r.keyArgument != "" || r.keyFrom != "" || r.lookup != nil
	switch {
	case !slices.Contains([]policy{"", policyRead, policyWrite, policyReplay, policyHold}, r.policy):
		c.refuse(s.Policy, "the policy is %q; use read, write, replay or hold", r.policy)
	case r.window != 0 && !r.marked():
		c.refuse(s.Window, "a window needs the policy replay or hold")
	case r.policy == policyRead && guardsWrites:
		c.refuse(s.Policy, "a tool with the policy read is passed on, and takes no arguments, key or lookup")
	case slices.Contains(r.arguments, r.keyArgument):
		c.refuse(s.KeyArgument, "%s is the key_argument, so it cannot be among the arguments that make two calls equal", r.keyArgument)
	case r.policy == "" && guardsWrites:
		r.policy = policyWrite
	}
	return r
}

func (c *checker) lookup(of string, s *lookupSettings) *lookup {
	l := &lookup{
		tool: c.text(s.Tool), done: c.pattern(s.Done), absent: c.pattern(s.Absent),
		settle: cmp.Or(c.duration(s.Settle, maxTimeout), defaultSettle), arguments: object{},
	}
	for name, value := range s.Arguments {
		var decoded any
		err := value.Decode(&decoded)
		if err == nil {
			l.arguments[name], err = json.Marshal(decoded)
		}
		if err != nil {
			c.refuse(value, "%s has no form in JSON", name)
		}
	}
	if l.tool == "" || l.done == nil {
		c.err = cmp.Or(c.err, fmt.Errorf("the lookup of %q needs a tool, and a pattern for done", of))
	}
	return l
}

func (c *checker) text(node yaml.Node) (text string) {
	if !node.IsZero() && (node.Decode(&text) != nil || text == "") {
		c.refuse(node, "expected some text")
	}
	return text
}

func (c *checker) list(node yaml.Node) (names []string) {
	var items []yaml.Node
	if !node.IsZero() && (node.Decode(&items) != nil || len(items) == 0) {
		c.refuse(node, "expected a list of names, such as [a, b]")
	}
	for _, item := range items {
		names = append(names, c.text(item))
	}
	return names
}

func (c *checker) duration(node yaml.Node, most time.Duration) time.Duration {
	text := c.text(node)
	d, err := time.ParseDuration(text)
	if text != "" && (err != nil || d <= 0 || d > most) {
		c.refuse(node, "%q is not a time such as 30s, 10m or 2h, above zero and at most %.0fh", text, most.Hours())
	}
	return d
}

func (c *checker) pattern(node yaml.Node) *regexp.Regexp {
	if node.IsZero() {
		return nil
	}
	pattern, err := regexp.Compile(c.text(node))
	if err != nil {
		c.refuse(node, "%v", err)
	}
	return pattern
}
