package request

import (
	"fmt"
	"maps"
	"net/http"
	"net/netip"
	"net/url"
	"regexp"
	"slices"
	"strings"

	"github.com/semel/semel/internal/kit/digest"
	"github.com/semel/semel/internal/kit/text"
)

// Asker is who sent a request, where nobody has said what identifies a caller:
// a hash of each header or variable, by its name. Any of them may be a
// credential or name a tenant, so all count but those known to vary between
// the retries of one caller. Its JSON is a stored format.
type Asker map[string]string

func anyOf(patterns ...string) *regexp.Regexp {
	return regexp.MustCompile(`^(` + strings.Join(patterns, "|") + `)$`)
}

// A name that is missing from these lists costs a refusal. One too many gives a
// caller another's answer. docs/http.md and docs/mcp.md describe them.
var (
	varyingHeader = anyOf(
		// Tracing.
		`traceparent|tracestate|baggage|b3|x-b3-.*|x-datadog-.*|ot-tracer-.*|x-ot-span-context|sentry-trace|newrelic|sw8`,
		`x-cloud-trace-context|grpc-trace-bin|elastic-apm-traceparent|x-instana-[tsl]|x-dynatrace|x-stripe-client-telemetry`,
		// The ids of one try.
		`(.*-)?(request|correlation|trace|span|invocation)-?id|cf-ray|x-amz-cf-id|x-azure-ref|x-vercel-id|x-varnish|postman-token`,
		// Retry counters, and the time that is left.
		`(.*-)?(retry|retries|attempts?)(-?(count|num|number|attempt|reason))?|amz-sdk-request|x-cloudtasks-task(retry|execution)count`,
		`(.*-)?(timeout|deadline)(-ms)?`,
		// Dates.
		`(.*-)?(date|timestamp)|x-(request|queue)-start`,
		// Lengths, and how the bodies travel.
		`content-(length|type|encoding|md5|digest)|(repr-)?digest|accept-encoding`,
		`connection|proxy-connection|keep-alive|te|trailer|transfer-encoding|upgrade|http2-settings|expect|priority`,
		// Forwarding addresses.
		`via|x-(original-)?forwarded-for|x-forwarded-(port|proto|scheme|server)|x-envoy-external-address|(x-real|x-client|true-client|cf-connecting|fastly-client|fly-client)-ip`,
		// What says which call this is, and not whose.
		`(x-)?idempotency-key|semel-(hop|root|parent|reference)|mcp-(session-id|protocol-version|method|name|param-.*)|last-event-id`,
	)
	varyingVariable = anyOf(
		// The terminal and the shell.
		`TERM|TERM_(PROGRAM|PROGRAM_VERSION|SESSION_ID)|COLORTERM|COLORFGBG|LS_COLORS|COLUMNS|LINES|TTY|GPG_TTY|DISPLAY|WINDOW|WINDOWID|SHLVL|OLDPWD|_`,
		`TMUX|TMUX_PANE|STY|ITERM_(SESSION_ID|PROFILE)|KITTY_(PID|WINDOW_ID)|WEZTERM_PANE|ALACRITTY_(LOG|SOCKET|WINDOW_ID)|WT_SESSION|GNOME_TERMINAL_(SCREEN|SERVICE)|STARSHIP_.*`,
		// One login, or one start of an editor or a service.
		`SSH_(TTY|CLIENT|CONNECTION|AUTH_SOCK|AGENT_PID)|XDG_(SESSION_ID|VTNR)|SECURITYSESSIONID|VSCODE_(PID|IPC_HOOK|IPC_HOOK_CLI|GIT_IPC_HANDLE)`,
		`INVOCATION_ID|JOURNAL_STREAM|SYSTEMD_EXEC_PID`,
		// Tracing.
		`TRACEPARENT|TRACESTATE|BAGGAGE`,
	)
)

// AskerOfRequest returns who sent r.
func AskerOfRequest(r *http.Request) Asker {
	asker := Asker{}
	for name, values := range r.Header {
		switch name = http.CanonicalHeaderKey(name); {
		case name == "Forwarded":
			asker.add(name, siteNames(forwardedHosts(values)...))
		case name == "X-Forwarded-Host":
			asker.add(name, siteNames(values...))
		case !varyingHeader.MatchString(strings.ToLower(name)):
			asker.add(name, values)
		}
	}
	asker.add("Host", siteNames(r.Host))
	return asker
}

// AskerOfEnviron returns who a process with this environment acts for.
func AskerOfEnviron(environ []string) Asker {
	asker := Asker{}
	for _, variable := range environ {
		if name, value, _ := strings.Cut(variable, "="); !varyingVariable.MatchString(name) {
			asker.add(name, []string{value}) // The last of a name wins, as in os/exec.
		}
	}
	return asker
}

func (a Asker) add(name string, values []string) {
	if len(values) > 0 {
		a[text.Safe(name)] = digest.Hex("semel/asker/v1", append([]string{name}, values...)...)
	}
}

// siteNames returns the hosts that may name a tenant. A port or an address only
// says which copy of a server was reached.
func siteNames(hosts ...string) (names []string) {
	for _, host := range hosts {
		name := strings.ToLower((&url.URL{Host: host}).Hostname())
		if _, err := netip.ParseAddr(name); err != nil && name != "" && name != "localhost" {
			names = append(names, name)
		}
	}
	return names
}

var forwardedHost = regexp.MustCompile(`(?i)\bhost="?([^";,]*)`)

// forwardedHosts picks the hosts out of a Forwarded header, whose other parts are addresses.
func forwardedHosts(values []string) (hosts []string) {
	for _, match := range forwardedHost.FindAllStringSubmatch(strings.Join(values, ","), -1) {
		hosts = append(hosts, match[1])
	}
	return hosts
}

// Differences returns the names, sorted, that only one of the two has or whose
// values differ. With none, they are the same caller.
func (a Asker) Differences(other Asker) []string {
	all := Asker{}
	maps.Copy(all, a)
	maps.Copy(all, other)
	return slices.DeleteFunc(slices.Sorted(maps.Keys(all)), func(name string) bool { return a[name] == other[name] })
}

// ListNames writes the result of [Asker.Differences] for a message, in bounded length.
func ListNames(names []string) string {
	const most = 10
	var shown []string
	for _, name := range names[:min(len(names), most)] {
		shown = append(shown, text.Clip(name, 64))
	}
	if len(names) > most {
		return fmt.Sprintf("%s and %d more", strings.Join(shown, ", "), len(names)-most)
	}
	return strings.Join(shown, ", ")
}
