package httpkey_test

import (
	"net/http"
	"testing"

	"github.com/semel/semel/dedupe/httpkey"
)

func TestOnlyWhatIsPlainlyAFormIsReadAsOne(t *testing.T) {
	t.Parallel()
	s := serve(t, httpkey.Config{}, created)
	upload := func(contentType, file string) sample {
		return sample{
			header: []string{"Content-Type", "multipart/form-data; boundary=outer"},
			body: "--outer\r\nContent-Disposition: form-data; name=f; filename=x\r\nContent-Type: " + contentType +
				"\r\n\r\n" + file + "\r\n--outer--\r\n",
		}
	}
	const urlEncoded = "application/x-www-form-urlencoded"
	one, other := parts("a=1"), parts("a=1")
	for name, c := range map[string][2]sample{
		"XML":                {form("<to>+4912</to>"), form("<to> 4912</to>")},
		"XML with attribute": {form("<to a='1'>+4912</to>"), form("<to a='1'> 4912</to>")},
		"text":               {form("b&a"), form("a&b")},
		"uploaded form":      {upload(urlEncoded, "a=1&b=2"), upload(urlEncoded, "b=2&a=1")},
		"uploaded multipart": {upload(one.header[1], one.body), upload(other.header[1], other.body)},
	} {
		s.postAs(name, c[0]).is(t, http.StatusCreated, "")
		if again := s.postAs(name, c[1]); again.status != http.StatusUnprocessableEntity {
			t.Errorf("%s: the other request got %d", name, again.status)
		}
	}
}
