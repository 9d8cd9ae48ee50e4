// Package redact takes the credentials out of the URLs and connection strings in a text.
// Go's HTTP client puts the whole URL in each of its errors, and Semel logs, traces,
// stores and forwards errors.
package redact

import (
	"encoding/json"
	"regexp"
	"strings"
)

// Mark stands in place of what was taken out.
const Mark = "REDACTED"

// rule replaces what follows the first group of its pattern, and keeps a second group.
type rule struct {
	// hints has characters of which every match has one.
	hints   string
	pattern *regexp.Regexp
}

const (
	scheme = `[a-zA-Z][a-zA-Z0-9+.-]*:(?:\\?/){2}`
	// rest goes to the end of a word, and leaves the punctuation that follows it in a sentence.
	rest = `(?:\\"|[^\s"])*[^\s"'.,:;)\]>\\]`
)

// Nobody can tell which parameter is the secret, so a query goes whole.
var rules = []rule{
	// User information. A password that was not escaped may have any character, but host:port/ is none.
	{"@", regexp.MustCompile(`(` + scheme + `)(?:[^\s"/:@\[]*:(?:\d*[^\d/\s"][^\s"]*|\d*)|[^\s"/?#]+)(@)`)},
	{"@", regexp.MustCompile(`("` + scheme + `)[^"/:@\[]*:\d*[^\d/"][^"]*(@)`)},
	{"@", regexp.MustCompile(`(^|[\s"'=])[^\s"':=]+:\S+(@(?:tcp|unix)\()`)},
	// What net/url says of a password with a slash in it.
	{`"`, regexp.MustCompile(`(invalid port ":)[^"]*(" after host)`)},
	// A query or a fragment: of a URL in quotes, which may have spaces, of any other, and of a bare path.
	{"?#", regexp.MustCompile(`("` + scheme + `[^"?#\s]*[?#])(?:\\[^"]|[^"\\])+(\\?")`)},
	{"?#%", regexp.MustCompile(`(` + scheme + `[^\s"?#]*?(?:[?#]|%3[Ff]))` + rest)},
	{"?", regexp.MustCompile(`(\S\?)[\w.%\[\]$-]+=` + rest)},
	{"&", regexp.MustCompile(`(&[\w.%\[\]$-]+=)` + rest)},
	// The settings of a connection string.
	{"=", regexp.MustCompile(`(?i)((?:password|passwd|pwd|secret|token|(?:api|access|account)[_-]?key) ?= ?)(?:'(?:\\.|[^'\\])*'|\\"[^"]*\\"|"[^"\s,:}\]][^"]*"|\{[^}"]*\}|[^\s;"=\\](?:[^\s;"]*[^\s;"\\])?)`)},
	// The services that are known to have their secret in the path.
	{"/", regexp.MustCompile(`(/bot)\d+:[\w-]{30,}`)},
	{"/", regexp.MustCompile(`(hooks\.slack\.com/\w+/|discord(?:app)?\.com/api/webhooks/)[\w/-]+`)},
}

// Text returns s with [Mark] in place of each credential. Doing so again changes nothing.
func Text(s string) string {
	for _, r := range rules {
		if strings.ContainsAny(s, r.hints) {
			s = r.pattern.ReplaceAllString(s, "${1}"+Mark+"${2}")
		}
	}
	return s
}

var jsonString = regexp.MustCompile(`"(?:\\.|[^"\\])*"`)

// JSON redacts each string in valid JSON.
func JSON(data []byte) []byte {
	return jsonString.ReplaceAllFunc(data, func(quoted []byte) []byte {
		var whole string
		_ = json.Unmarshal(quoted, &whole) // It is valid.
		if text := Text(whole); text != whole {
			quoted, _ = json.Marshal(text)
		}
		return quoted
	})
}

// Error returns an error whose text is redacted, and of which errors.Is and errors.As say what
// they say of err. That is err itself if it is nil or has nothing to hide.
func Error(err error) error {
	if err == nil {
		return nil
	}
	whole := err.Error()
	if text := Text(whole); text != whole {
		return &redacted{text, err}
	}
	return err
}

type redacted struct {
	text string
	err  error
}

func (r *redacted) Error() string { return r.text }
func (r *redacted) Unwrap() error { return r.err }
