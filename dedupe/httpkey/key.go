package httpkey

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/canon"
	"github.com/semel/semel/internal/message"
	"github.com/semel/semel/internal/request"
)

// maxKeyBytes is the length of the longest valid key.
const maxKeyBytes = 255

// KeyFromHeader returns a [Config.Key] that reads the named header, such as
// X-GitHub-Delivery or Webhook-Id.
func KeyFromHeader(name string) func(*http.Request, []byte) (string, error) {
	return func(r *http.Request, _ []byte) (string, error) {
		return onlyValue("the header "+name, r.Header.Values(name))
	}
}

// KeyFromBody returns a [Config.Key] that reads a string or a number from a JSON
// body, at a dotted path such as "id" or "event.id". In a URL-encoded form it
// reads the field of that name. A number counts by its value, so 1000 and 1e3
// give the same key.
func KeyFromBody(path string) func(*http.Request, []byte) (string, error) {
	what := "the body's " + path
	return func(r *http.Request, body []byte) (string, error) {
		// curl -d sends JSON as a form, so the type alone does not tell.
		if json.Valid(body) {
			return keyInJSON(what, body, strings.Split(path, "."))
		}
		if !strings.HasPrefix(strings.ToLower(r.Header.Get("Content-Type")), "application/x-www-form-urlencoded") {
			return "", fmt.Errorf("%w: the body is neither JSON nor a URL-encoded form", semel.ErrNoKey)
		}
		form, _ := url.ParseQuery(string(body)) // It skips a field that is malformed.
		return onlyValue(what, form[path])
	}
}

// CloudEventKey is a [Config.Key] for CloudEvents, in binary or structured mode.
// The key is semel.DeriveKey("cloudevent", source, id).
func CloudEventKey(r *http.Request, body []byte) (string, error) {
	return message.CloudEventKey(r.Header, body)
}

func keyInJSON(what string, value json.RawMessage, path []string) (string, error) {
	for _, name := range path {
		var object map[string]json.RawMessage
		if json.Unmarshal(value, &object) != nil || object[name] == nil {
			return onlyValue(what, nil)
		}
		value = object[name]
	}
	var text string
	if json.Unmarshal(value, &text) == nil {
		return onlyValue(what, []string{text})
	}
	var number json.Number
	if json.Unmarshal(bytes.TrimSpace(value), &number) != nil {
		return "", fmt.Errorf("%s is neither a string nor a number", what)
	}
	return keyOfNumber(what, number)
}

// keyOfNumber spells a number in one way, and exactly: a float64 would merge large ids.
func keyOfNumber(what string, number json.Number) (string, error) {
	if !strings.ContainsAny(number.String(), ".eE") {
		return number.String(), nil
	}
	canonical, err := canon.JSON([]byte(number))
	if err != nil {
		return "", fmt.Errorf("%s has an exponent beyond 32 bits", what)
	}
	// The canonical form gives a long run of zeros as an exponent, and a plain integer has them all.
	digits, exponent, _ := strings.Cut(string(canonical), "e")
	if zeros, _ := strconv.Atoi(exponent); zeros > 0 && zeros <= maxKeyBytes-len(digits) {
		return digits + strings.Repeat("0", zeros), nil
	}
	return string(canonical), nil
}

func onlyValue(what string, values []string) (string, error) {
	values = slices.Compact(slices.Clone(values))
	switch {
	case len(values) > 1:
		return "", fmt.Errorf("%s is given twice, with different values", what)
	case len(values) == 0 || values[0] == "":
		return "", fmt.Errorf("%w: %s is missing or empty", semel.ErrNoKey, what)
	}
	return values[0], nil
}

// findKey asks Config.Key. The key is empty if the request has none and needs none.
func (m *Middleware) findKey(r *http.Request, plain []byte) (string, *request.Problem) {
	key, err := m.cfg.Key(r, plain)
	if err == nil {
		err = semel.Identity{Key: key}.Validate()
	}
	missing := errors.Is(err, semel.ErrNoKey)
	switch {
	case err == nil:
		return key, nil
	case missing && (m.cfg.Optional || m.cfg.MakeKey):
		return "", nil
	case missing:
		return "", &request.Problem{Code: request.CodeKeyMissing, Detail: "This request needs a key: " + err.Error() + "."}
	}
	return "", &request.Problem{Code: request.CodeKeyInvalid, Detail: "The request's key cannot be read: " + err.Error() + "."}
}
