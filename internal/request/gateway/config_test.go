package gateway

import (
	"encoding/json"
	"net/http"
	"reflect"
	"strings"
	"testing"
)

func TestAMistakeInTheFileNamesItsLine(t *testing.T) {
	for file, want := range map[string]string{
		"tools:\n  a:\n    polcy: read":                             "line 3: field polcy not found",
		"tool: {}":                                                  "line 1: field tool not found",
		"tools:\n  a:\n    lookup:\n      don: x":                   "line 4: field don not found",
		"credentials:":                                              "line 1: expected a list",
		"credentials: [a, ~]":                                       "line 1: expected some text",
		"\nprincipal:":                                              "line 2: expected some text",
		"tools:\n  a:\n    policy: once":                            `line 3: the policy is "once"`,
		"tools:\n  a: {}\n  a: {}":                                  `line 3: mapping key "a" already defined`,
		"tools:\n  a: read":                                         "line 2: cannot unmarshal !!str `read`",
		"tools:\n  a: {window: 1h}":                                 "line 2: a window needs",
		"tools:\n  a:\n    policy: hold\n    window: 10":            `line 4: "10" is not a time`,
		"tools:\n  a:\n    arguments: []":                           "line 3: expected a list",
		"tools:\n  a: {policy: read, key_from: k}":                  "line 2: a tool with the policy read",
		"tools:\n  a: {key_argument: k, arguments: [k]}":            "line 2: k is the key_argument",
		"tools:\n  a:\n    lookup: {tool: b}":                       `the lookup of "a" needs`,
		"tools:\n  a:\n    lookup:\n      tool: b\n      done: '('": "line 5: error parsing regexp",
		"\ntools:\n\ta: {}":                                         "line 3",
		"timeout: 1m\n---\ntimeout: 2m":                             "line 2: a second document",
		"principal: a\ncredentials: [b]":                            "line 1: give either",
	} {
		if _, err := parseRules([]byte(file)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %s", file, err, want)
		}
	}
}

func TestOrdinaryFilesReadAlike(t *testing.T) {
	const clean = "tools:\n  pay:\n    policy: hold\n"
	for _, file := range []string{
		clean, "\ufeff" + clean, strings.ReplaceAll(clean, "\n", "\r\n"), "---\n# A comment.\n" + clean + "---\n",
		"\xff\xfe" + strings.Join(strings.Split(clean, ""), "\x00") + "\x00",
		"{\n\t\"tools\": {\"pay\": {\"policy\": \"hold\"}}\n}", "tools:\n  mail: &once {policy: hold}\n  pay: *once",
		"tools:\n  mail: {policy: &once hold}\n  pay: {policy: *once}",
	} {
		if rules, err := parseRules([]byte(file)); err != nil || rules.of("pay").policy != policyHold {
			t.Errorf("%q: got %+v, %v", file, rules, err)
		}
	}
}

func TestEveryJSONFileReadsAsJSONHasIt(t *testing.T) {
	rules, err := parseRules([]byte("\ufeff{\"tools\"\n:\t{\"a\\/b \\ud83d\\ude00\":{\"key_from\":\"\\\"\u0085\x7f#\\\\\"}}}"))
	if got := rules.of("a/b 😀").keyFrom; err != nil || got != "\"\u0085\x7f#\\" {
		t.Errorf("got %q, %v", got, err)
	}
	if _, err := parseRules([]byte("{\"tools\"\n:{\"\\/\":\n{\"policy\":\"once\"}}}")); err == nil || !strings.Contains(err.Error(), "line 3") {
		t.Errorf("got %v, want a mistake in line 3", err)
	}
}

func TestTheGuessOfSchemaVersion2DoesNotChange(t *testing.T) {
	var rules Rules
	for variable, counts := range map[string]bool{
		"GITHUB_TOKEN=a": true, "BRAVE_API_KEY=a": true, "DSN=postgres://u:p@db/x": true,
		"DATABASE_URL=postgres://u:p@db/x": false, "PGPASSWORD=a": false, "SSH_AUTH_SOCK=/a": false, "PATH=/a": false, "XAUTHORITY=/a": false,
	} {
		if got := rules.callerOfProcess(nil, []string{variable}, "").guess != ""; got != counts {
			t.Errorf("%s counts: %v", variable, got)
		}
	}
	for name, counts := range map[string]bool{
		"Authorization": true, "X-Api-Key": true, "X-Auth-Token": true, "Cookie": true,
		"Idempotency-Key": false, "Mcp-Param-Key": false, "Mcp-Session-Id": false, "User-Agent": false, "Semel-Scope": false,
	} {
		if got := rules.callerOfRequest(&http.Request{Header: http.Header{name: {"a"}}}).guess != ""; got != counts {
			t.Errorf("%s counts: %v", name, got)
		}
	}
}

func FuzzParseAgreesWithEncodingJSON(f *testing.F) {
	for _, seed := range []string{`{}`, ` {"a" : [1,{"b":"}\\"}] ,"\u0061":"\",:", "":{}} `, `[{}]`, `{"a":`, `null`} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		var want object
		if json.Unmarshal(data, &want) != nil || len(want) >= maxMembers {
			want = nil
		}
		if got := parse(data); !reflect.DeepEqual(got, want) {
			t.Errorf("got %s, want %s", got, want)
		}
	})
}
