package gateway

import (
	"cmp"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
	"time"

	"go.yaml.in/yaml/v3"
)

// settings has a reader for each name that a mapping may have.
type settings map[string]func(value *yaml.Node) error

func readSettings(node *yaml.Node, known settings) error {
	return eachEntry(node, func(name, value *yaml.Node) error {
		read, ok := known[name.Value]
		if !ok {
			return mistake(name, "there is no setting %q here; use %s", name.Value, strings.Join(slices.Sorted(maps.Keys(known)), ", "))
		}
		return read(value)
	})
}

func eachEntry(node *yaml.Node, visit func(name, value *yaml.Node) error) error {
	if node.Tag == "!!null" {
		return nil
	}
	if node.Kind != yaml.MappingNode {
		return mistake(node, "expected entries of the form `name: value`")
	}
	seen := map[string]bool{}
	for pair := range slices.Chunk(node.Content, 2) {
		name, value := pair[0], cmp.Or(pair[1].Alias, pair[1])
		if seen[name.Value] {
			return mistake(name, "%q is given twice", name.Value)
		}
		seen[name.Value] = true
		if err := visit(name, value); err != nil {
			return err
		}
	}
	return nil
}

func readText(into *string) func(*yaml.Node) error {
	return func(node *yaml.Node) error {
		if node.Kind != yaml.ScalarNode || node.Tag == "!!null" || node.Value == "" {
			return mistake(node, "expected some text")
		}
		*into = node.Value
		return nil
	}
}

func readList(into *[]string) func(*yaml.Node) error {
	return func(node *yaml.Node) error {
		if node.Kind != yaml.SequenceNode || len(node.Content) == 0 {
			return mistake(node, "expected a list of names, such as [a, b]")
		}
		*into = make([]string, len(node.Content))
		for i, item := range node.Content {
			if err := readText(&(*into)[i])(item); err != nil {
				return err
			}
		}
		return nil
	}
}

func readDuration(into *time.Duration, most time.Duration) func(*yaml.Node) error {
	return func(node *yaml.Node) error {
		d, err := time.ParseDuration(node.Value)
		if err != nil || d <= 0 || d > most {
			return mistake(node, "%q is not a time such as 30s, 10m or 2h, above zero and at most %.0fh", node.Value, most.Hours())
		}
		*into = d
		return nil
	}
}

func readPattern(into **regexp.Regexp) func(*yaml.Node) error {
	return func(node *yaml.Node) (err error) {
		var pattern string
		if err := readText(&pattern)(node); err != nil {
			return err
		}
		if *into, err = regexp.Compile(pattern); err != nil {
			return mistake(node, "%v", err)
		}
		return nil
	}
}

func mistake(at *yaml.Node, format string, args ...any) error {
	return fmt.Errorf("line %d: %s", at.Line, fmt.Sprintf(format, args...))
}
