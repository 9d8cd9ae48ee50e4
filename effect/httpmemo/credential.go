package httpmemo

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strings"
)

// maxTokenMessage bounds the bodies that are searched for the signs of a token exchange.
const maxTokenMessage = 128 << 10

var (
	// tokenHeaders are required by the credential services of Google, Azure and AWS.
	tokenHeaders = []string{
		"Metadata-Flavor", "Metadata", "X-Identity-Header",
		"X-Aws-Ec2-Metadata-Token", "X-Aws-Ec2-Metadata-Token-Ttl-Seconds", "X-Amz-Sso_bearer_token",
	}
	tokenPath = regexp.MustCompile(`(?i)(/(id|issue|access_?)?token|/access_tokens|/client_secrets|/v1/credentials|` +
		`:generate(access|id)token|:sign(jwt|blob))/?$|/v2/credentials/|/iam/security-credentials|/idtoken/`)
	stsAction = regexp.MustCompile(`^(AssumeRole\w*|Get(Session|Federation|WebIdentity)Token)$`)

	// tokenMember is a member of a JSON object that holds a token or a key.
	tokenMember = regexp.MustCompile(`^((access|id|refresh|session)_?token|secretaccesskey)$`)
	// awsKey is in the answers of STS, SSO and Cognito, which nest it.
	awsKey      = regexp.MustCompile(`(?i)["<]secret(access)?key[">]`)
	signedToken = regexp.MustCompile(`^"?eyJ[\w-]+\.[\w-]+\.[\w-]*"?$`)
)

// asksForToken reports whether a request is for a credential. That must be known
// before its name is looked up, or a rerun would give it the model's answer.
func asksForToken(req *http.Request, body []byte) bool {
	hasHeader := slices.ContainsFunc(tokenHeaders, func(name string) bool { return req.Header.Get(name) != "" })
	if hasHeader || tokenPath.MatchString(req.URL.Path) || isTokenForm(req.URL.RawQuery) {
		return true
	}
	var grant struct {
		OAuth string `json:"grant_type"`
		Cloud string `json:"grantType"`
	}
	if json.Unmarshal(body, &grant) == nil {
		return grant.OAuth != "" || grant.Cloud != ""
	}
	return mediaType(req.Header) == "application/x-www-form-urlencoded" && isTokenForm(string(body))
}

func isTokenForm(encoded string) bool {
	form, _ := url.ParseQuery(encoded) // The fields that do parse are enough.
	return form.Has("grant_type") || stsAction.MatchString(form.Get("Action"))
}

// peekBody returns a request's body if it is known to be small, and a request
// that still has all of it.
func peekBody(req *http.Request) (*http.Request, []byte, error) {
	if req.Body == nil || req.ContentLength <= 0 || req.ContentLength > maxTokenMessage {
		return req, nil, nil
	}
	body, err := io.ReadAll(io.LimitReader(req.Body, req.ContentLength))
	if err != nil {
		closeBody(req)
		return nil, nil, fmt.Errorf("semel: reading the request's body: %w", err)
	}
	whole := *req
	whole.Body = readCloser{io.MultiReader(bytes.NewReader(body), req.Body), req.Body.Close}
	return &whole, body, nil
}

// holdsToken reports whether a response gives a credential, for when its request
// showed no sign. It looks only at the top level, where no model's words are.
func holdsToken(body []byte) bool {
	if len(body) > maxTokenMessage {
		return false
	}
	body = bytes.TrimSpace(body)
	if signedToken.Match(body) {
		return true
	}
	var members map[string]json.RawMessage
	if json.Unmarshal(body, &members) != nil {
		return bytes.HasPrefix(body, []byte("<")) && awsKey.Match(body)
	}
	for name, value := range members {
		switch name = strings.ToLower(name); {
		case tokenMember.MatchString(name) && !isBlank(value),
			(name == "token" || name == "value") && signedToken.Match(value),
			strings.HasSuffix(name, "credentials") && awsKey.Match(value):
			return true
		}
	}
	return false
}

// isCredentialHeader is true of the headers in which a server gives or echoes one.
// Counts such as X-Ratelimit-Remaining-Tokens are not among them.
func isCredentialHeader(header string) bool {
	for _, ending := range []string{"cookie", "authorization", "api-key", "apikey", "-token", "secret"} {
		if strings.HasSuffix(strings.ToLower(header), ending) {
			return true
		}
	}
	return false
}
