package httpmemo_test

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/semel/semel/effect/httpmemo"
)

// sent is a request to the stand-in.
type sent struct{ method, path, header, kind, body string }

func (m *model) send(ctx context.Context, s sent) string {
	m.t.Helper()
	req, err := http.NewRequestWithContext(ctx, cmp.Or(s.method, http.MethodPost), m.server.URL+s.path, strings.NewReader(s.body))
	if err != nil {
		m.t.Fatal(err)
	}
	req.Header.Set("Content-Type", cmp.Or(s.kind, plain))
	if s.header != "" {
		req.Header.Set(s.header, "true")
	}
	resp, err := (&http.Client{Transport: &m.memos}).Do(req)
	if err != nil {
		return err.Error()
	}
	defer resp.Body.Close()
	got, _ := io.ReadAll(resp.Body)
	return string(got)
}

const form = "application/x-www-form-urlencoded"

func TestARequestForATokenPassesThrough(t *testing.T) {
	m := newModel(t, func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		_, _ = fmt.Fprintf(w, "opaque %s", body)
	})
	requests := map[string]sent{
		"oauth":       {kind: form, body: "client_id=a&grant_type=client_credentials"},
		"federation":  {kind: document, body: `{"grant_type":"urn:ietf:params:oauth:grant-type:jwt-bearer"}`},
		"google sts":  {kind: document, body: `{"grantType":"urn:ietf:params:oauth:grant-type:token-exchange"}`},
		"impersonate": {path: "/v1/projects/-/serviceAccounts/a:generateAccessToken"},
		"aws sts":     {kind: form, body: "Action=AssumeRoleWithWebIdentity&Version=2011-06-15"},
		"aws query":   {method: http.MethodGet, path: "/?Action=GetSessionToken"},
		"aws session": {method: http.MethodPut, header: "X-aws-ec2-metadata-token-ttl-seconds"},
		"container":   {method: http.MethodGet, path: "/v2/credentials/id"},
		"google":      {method: http.MethodGet, header: "Metadata-Flavor"},
		"azure":       {method: http.MethodGet, header: "Metadata"},
		"by path":     {path: "/oauth2/token"},
	}
	for name, token := range requests {
		for _, question := range []string{"first", "second"} {
			run := httpmemo.Name(m.run(), name)
			for _, ctx := range []context.Context{run, m.run()} {
				if got := m.send(ctx, token); got != "opaque "+token.body {
					t.Errorf("%s: the token is %q", name, got)
				}
			}
			if got := m.send(run, sent{body: question}); got != "opaque first" {
				t.Errorf("%s: the answer is %q", name, got)
			}
		}
	}
	if m.stored() != len(requests) {
		t.Errorf("%d memos", m.stored())
	}
}

func TestAPromptAboutTokensIsNoRequestForOne(t *testing.T) {
	m := newModel(t, echo)
	for i, s := range []sent{
		{kind: form, body: `{"prompt":"explain a=b&grant_type=password"}`},
		{kind: document, body: `{"messages":[{"grant_type":"password"}]}`},
		{path: "/v1/messages/count_tokens", body: "{}"},
	} {
		if got := m.send(httpmemo.Name(m.run(), fmt.Sprint(i)), s); got != s.body || m.stored() != i+1 {
			t.Errorf("%d memos after %q", m.stored(), got)
		}
	}
}

func TestAResponseWithATokenIsNeverStored(t *testing.T) {
	m := newModel(t, echo)
	for _, body := range []string{
		`{"access_token":"secret","expires_in":3600}`,
		`{"AccessKeyId":"a","SecretAccessKey":"secret"}`,
		`{"Credentials":{"SecretKey":"secret"}}`,
		`<AssumeRoleResponse><SecretAccessKey>secret</SecretAccessKey></AssumeRoleResponse>`,
		`{"value":"eyJh.secret.c2ln"}`,
		"eyJh.secret.c2ln\n",
	} {
		if got := m.send(httpmemo.Name(m.run(), "turn"), sent{body: body}); got != body || m.stored() > 0 {
			t.Errorf("%d memos after %q", m.stored(), got)
		}
	}
}
