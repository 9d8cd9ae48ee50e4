package redact

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/url"
	"strings"
	"testing"
)

func TestText(t *testing.T) {
	for in, want := range map[string]string{
		`Post "https://api.test/v1/run?key=SECRET&alt=sse": EOF`:        `Post "https://api.test/v1/run?REDACTED": EOF`,
		`Get "http://h/find?q=two words&SECRET": EOF`:                   `Get "http://h/find?REDACTED": EOF`,
		`call https://h/x?SECRET: 503`:                                  `call https://h/x?REDACTED: 503`,
		`call https://h/x?q=a b&sig=SECRET failed`:                      `call https://h/x?REDACTED b&sig=REDACTED failed`,
		`(see https://h/#access_token=SECRET).`:                         `(see https://h/#REDACTED).`,
		`GET /v1/x?appid=SECRET gave 500`:                               `GET /v1/x?REDACTED gave 500`,
		`{"url":"https:\/\/h\/x?a=1\u0026k=SECRET","n":1}`:              `{"url":"https:\/\/h\/x?REDACTED","n":1}`,
		`"Get \"http://h/x?k=SECRET\": EOF"`:                            `"Get \"http://h/x?REDACTED\": EOF"`,
		`https://h/to/https%3A%2F%2Fx%3Fk%3DSECRET failed`:              `https://h/to/https%3A%2F%2Fx%3FREDACTED failed`,
		`Get "https://SECRET:***@h/x": EOF`:                             `Get "https://REDACTED@h/x": EOF`,
		`Get "https://SECRET:@h/x": EOF`:                                `Get "https://REDACTED@h/x": EOF`,
		`nats://SECRET@a:4222 and redis://:SECRET@b:6379/0`:             `nats://REDACTED@a:4222 and redis://REDACTED@b:6379/0`,
		`postgres://app:SE@CR/E?T@db/shop is down`:                      `postgres://REDACTED@db/shop is down`,
		`parse "postgres://app:SE CRET@db": bad`:                        `parse "postgres://REDACTED@db": bad`,
		`parse "pg://a:SECRET/x@db": invalid port ":SECRET" after host`: `parse "pg://REDACTED@db": invalid port ":REDACTED" after host`,
		`open app:SECRET@tcp(db:3306)/shop`:                             `open REDACTED@tcp(db:3306)/shop`,
		`host=db password='SE \' CRET' user=app`:                        `host=db password=REDACTED user=app`,
		`{"e":"password=\"SECRET\" is wrong","f":"token=","g":"h"}`:     `{"e":"password=REDACTED is wrong","f":"token=","g":"h"}`,
		`{"e":"http://h/x?k=SECRET is gone\n","f":"ann@h"}`:             `{"e":"http://h/x?REDACTED","f":"ann@h"}`,
		`Server=db;Pwd=SECRET;AccountKey=SECRET==;Port=1`:               `Server=db;Pwd=REDACTED;AccountKey=REDACTED;Port=1`,
		`Post "https://hooks.slack.com/services/T0/B0/SECRET": EOF`:     `Post "https://hooks.slack.com/services/REDACTED": EOF`,
		`https://h/bot12:SECRET` + strings.Repeat("a", 30) + `/send`:    `https://h/botREDACTED/send`,
	} {
		if got := Text(in); got != want || Text(got) != got {
			t.Errorf("%s\n got %s\nthen %s\nwant %s", in, got, Text(got), want)
		}
	}
	for _, harmless := range []string{
		`Get "http://h:8080/users/ann@example.com": EOF`, `http://[::1]:80/@ann`, `mail ann@example.com? No. a & b = c`, `key=order-17 max_tokens=5 token == nil`,
		`Get "https://h/x": why? "because"`, `WHERE id = ? AND n=?`,
	} {
		if got := Text(harmless); got != harmless {
			t.Errorf("%s became %s", harmless, got)
		}
	}
}

var errCall = fmt.Errorf("charge: %w", &url.Error{Op: "Post", URL: "https://h/x?key=SECRET", Err: context.DeadlineExceeded})

func TestErrorKeepsWhatItWraps(t *testing.T) {
	err := Error(errCall)
	inner, found := errors.AsType[*url.Error](err)
	if strings.Contains(err.Error(), "SECRET") || !errors.Is(err, context.DeadlineExceeded) || !errors.Is(err, errCall) || !found || !inner.Timeout() {
		t.Errorf("got %v, with %v in it", err, inner)
	}
	if Error(nil) != nil || Error(context.Canceled) != context.Canceled { //nolint:errorlint // It must be the very same.
		t.Error("an error with nothing to hide was wrapped")
	}
}

func TestLogger(t *testing.T) {
	var out bytes.Buffer
	address := &url.URL{Scheme: "http", Host: "h", RawQuery: "k=SECRET"}
	Logger(slog.New(slog.NewJSONHandler(&out, nil))).With("upstream", address).Warn(errCall.Error(), "error", errCall, "why", errCall.Error(), "key", "a?b=c", "n", 1)
	if got := out.String(); strings.Contains(got, "SECRET") || strings.Count(got, Mark) != 4 || !strings.Contains(got, `"key":"a?b=c","n":1`) {
		t.Errorf("logged %s", got)
	}
}
