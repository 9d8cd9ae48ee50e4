package httpkey_test

import (
	"net/http"
	"testing"

	"github.com/semel/semel/dedupe/httpkey"
	"github.com/semel/semel/internal/canon"
)

func fingerprintOf(body string) []byte {
	fingerprint, _ := canon.Fingerprint("POST /orders", []byte(body))
	return fingerprint
}

func TestANewKeyStoresOnlyItsContentsFingerprint(t *testing.T) {
	t.Parallel()
	s := serve(t, httpkey.Config{}, created)
	s.postAs("k", encoded("gzip", "text")).is(t, http.StatusCreated, "")
	s.postAs("k", encoded("br", "text")).is(t, http.StatusCreated, "")
	s.postAs("k", encoded("br", "other")).is(t, http.StatusUnprocessableEntity, "key_reused")
	const query = `SELECT FROM semel.task_keys WHERE fingerprint IS NULL AND content_fingerprint = $1 AND duplicates = 1`
	if must(s.pool.Exec(t.Context(), query, fingerprintOf("text"))).RowsAffected() != 1 {
		t.Error("the key does not have just that fingerprint, and one duplicate")
	}
}

func TestKeysOfEarlierSchemaVersionsStillMatch(t *testing.T) {
	t.Parallel()
	const order = `{"n":1}`
	direct, parsing := serve(t, httpkey.Config{}, created), behindParser(t, httpkey.Config{}, created)
	zipped, bare, unsorted := encoded("gzip", order), encoded("bare deflate", order), form("b=2&a=1")
	for name, c := range map[string]struct {
		*service
		first sample
		// ofBytes and ofContent are the bodies that the stored fingerprints are of.
		ofBytes, ofContent string
		repeats, others    []sample
	}{
		"1, plain":        {direct, sample{body: order}, order, "", []sample{zipped}, []sample{{body: `{"n":2}`}, {}}},
		"1, gzip":         {direct, zipped, zipped.body, "", nil, []sample{{body: order}, encoded("gzip", `{"n":2}`)}},
		"1, form":         {direct, unsorted, unsorted.body, "", nil, []sample{form("a=1&b=2"), form("b=3&a=1")}},
		"1, parsed form":  {parsing, unsorted, "", "", []sample{form("a=1&b=2")}, []sample{{query: "?other"}}},
		"2, gzip":         {direct, zipped, zipped.body, order, []sample{{body: order}, encoded("br", order)}, []sample{encoded("gzip", `{"n":2}`)}},
		"2, bare deflate": {direct, bare, bare.body, order, []sample{zipped}, []sample{encoded("bare deflate", `{"n":2}`)}},
		"2, form":         {direct, unsorted, unsorted.body, "a=1&b=2", []sample{form("a=1&b=2"), {body: unsorted.body}}, []sample{form("b=3&a=1")}},
		"2, parsed form":  {parsing, unsorted, "", "a=1&b=2", []sample{form("a=1&b=2")}, []sample{form("b=3&a=1"), form(""), {}}},
	} {
		first := c.postAs(name, c.first).is(t, http.StatusCreated, "")
		var ofContent []byte
		if c.ofContent != "" {
			ofContent = fingerprintOf(c.ofContent)
		}
		const store = `UPDATE semel.task_keys SET fingerprint = $2, content_fingerprint = $3 WHERE key = $1`
		must(c.pool.Exec(t.Context(), store, name, fingerprintOf(c.ofBytes), ofContent))
		for i, repeat := range append(c.repeats, c.first) {
			if again := c.postAs(name, repeat); !again.replayed() || again.body != first.body {
				t.Errorf("version %s: repeat %d got %d %s", name, i, again.status, again.body)
			}
		}
		for i, other := range c.others {
			if again := c.postAs(name, other); again.status != http.StatusUnprocessableEntity {
				t.Errorf("version %s: other request %d got %d", name, i, again.status)
			}
		}
	}
	direct.expect(6, 6)
	parsing.expect(2, 2)
}
