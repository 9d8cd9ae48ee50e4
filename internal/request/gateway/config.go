package gateway

import (
	"cmp"
	"fmt"
	"io"
	"os"
	"regexp"
	"time"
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

// ReadRules reads a configuration file. An error says where the mistake is.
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
