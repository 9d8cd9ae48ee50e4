package httpkey_test

import (
	"strings"
	"testing"

	"github.com/semel/semel/dedupe/httpkey"
)

func TestANumberHasOneKeyHoweverItIsSpelled(t *testing.T) {
	t.Parallel()
	keyOf := func(number string) (string, error) {
		return httpkey.KeyFromBody("id")(nil, []byte(`{"id": `+number+` }`))
	}
	long := "1" + strings.Repeat("0", 30)
	for want, spellings := range map[string][]string{
		"1000000":          {"1000000", "1000000.0", "1e6", "0.1E+7"},
		"9007199254740993": {"9007199254740993", "9007199254740993.0"},
		"0":                {"0", "0.0", "0e9"},
		"-15e-1":           {"-1.5", "-1.50"},
		long:               {long, long + ".0", "1e30"},
		"1e2000000000":     {"1e2000000000", "10e1999999999"},
	} {
		for _, number := range spellings {
			if key, err := keyOf(number); key != want {
				t.Errorf("%s: got %q, %v, want %q", number, key, err, want)
			}
		}
	}
	if key, err := keyOf("1e99999999999"); err == nil {
		t.Errorf("an exponent beyond 32 bits gave %q", key)
	}
}
