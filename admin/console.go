package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"html/template"
	"log/slog"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"path"
	"slices"
	"strings"
	"time"
)

// ConsoleConfig says who may use a console, and under which names.
type ConsoleConfig struct {
	// Authorize is required, and is asked about every request. An error refuses
	// the request with status 403. It is logged, and the visitor does not see it.
	Authorize func(*http.Request) (Access, error)
	// Hosts are the names in the Host header that the console answers to, without
	// a port. Loopback, and the IP address that a request arrived at, need not be
	// listed. Any other name is refused, or a hostile site could point its own
	// name at this server.
	Hosts []string
	// Logger gets refusals and failures. Default: slog.Default().
	Logger *slog.Logger
}

// Access is what one visitor of the console may do.
type Access struct {
	// Actor names the visitor in the audit. Without one, access is read-only.
	Actor string
	// ReadOnly hides the actions and refuses them. Payloads are still shown.
	ReadOnly bool
}

// Console returns the web console. Its links are relative, so it can be mounted
// at any path that ends in a slash, with or without [http.StripPrefix].
func (a *Admin) Console(config ConsoleConfig) (http.Handler, error) {
	if config.Authorize == nil {
		return nil, errors.New("semel: admin.ConsoleConfig.Authorize is required: the console shows payloads and settles tasks")
	}
	c := &console{admin: a, authorize: config.Authorize, logger: cmp.Or(config.Logger, slog.Default()), origins: http.NewCrossOriginProtection()}
	for _, host := range config.Hosts {
		_, notIP := netip.ParseAddr(host)
		if host == "" || notIP != nil && strings.ContainsAny(host, ":/* ") {
			return nil, fmt.Errorf("semel: the console's host %q must be a bare name or IP address, with no scheme, port or wildcard", host)
		}
		c.hosts = append(c.hosts, strings.ToLower(host))
	}
	var err error
	if c.templates, err = parseConsoleTemplates(); err != nil {
		return nil, err
	}
	return c, nil
}

type console struct {
	admin     *Admin
	authorize func(*http.Request) (Access, error)
	hosts     []string
	logger    *slog.Logger
	origins   *http.CrossOriginProtection
	templates *template.Template
}

// visit is one request that has passed the guards.
type visit struct {
	*console
	w      http.ResponseWriter
	r      *http.Request
	page   string
	form   url.Values
	access Access
	begun  bool // the top of the page has been sent
}

// consoleReadTimeout keeps a slow page from holding a connection that the
// workers of the same pool need.
const consoleReadTimeout = 30 * time.Second

func (c *console) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	header := w.Header()
	header.Set("Content-Security-Policy", "default-src 'none'; style-src 'self'; img-src 'self'; form-action 'self'; frame-ancestors 'none'; base-uri 'none'")
	header.Set("X-Content-Type-Options", "nosniff")
	header.Set("Referrer-Policy", "same-origin")
	header.Set("Cache-Control", "no-store")

	if !c.knowsHost(r) {
		http.Error(w, "The console does not answer to this host name. Add it to ConsoleConfig.Hosts, or pass it to semel ui --host.", http.StatusForbidden)
		return
	}
	if c.origins.Check(r) != nil {
		http.Error(w, "The request came from another site.", http.StatusForbidden)
		return
	}
	access, err := c.authorize(r)
	if err != nil {
		c.logger.InfoContext(r.Context(), "semel: console access refused", "error", err)
		http.Error(w, "You may not use this console.", http.StatusForbidden)
		return
	}
	access.ReadOnly = access.ReadOnly || access.Actor == ""
	v := &visit{console: c, w: w, r: r, access: access}
	_, v.page = path.Split(r.URL.Path)
	if err := v.route(); err != nil {
		v.fail(err)
	}
}

func (c *console) knowsHost(r *http.Request) bool {
	host := strings.ToLower((&url.URL{Host: r.Host}).Hostname())
	if host == "localhost" || slices.Contains(c.hosts, host) {
		return true
	}
	ip, err := netip.ParseAddr(host)
	if err != nil {
		return false
	}
	local, ok := r.Context().Value(http.LocalAddrContextKey).(*net.TCPAddr)
	return ip.IsLoopback() || ok && local.AddrPort().Addr().Unmap() == ip
}

// route goes by the last part of the path alone, so the prefix does not matter.
func (v *visit) route() (err error) {
	if v.page == "act" {
		return v.act()
	}
	if err := v.allow(http.MethodGet, http.MethodHead); err != nil {
		return err
	}
	if v.form, err = url.ParseQuery(v.r.URL.RawQuery); err != nil {
		return fmt.Errorf("%w: %w", ErrInvalid, err)
	}
	ctx, cancel := context.WithTimeout(v.r.Context(), consoleReadTimeout)
	defer cancel()
	switch v.page {
	case "":
		if asked, err := url.ParseRequestURI(v.r.RequestURI); err == nil && asked.Path != "" && !strings.HasSuffix(asked.Path, "/") {
			return v.redirect("./" + path.Base(asked.EscapedPath()) + "/") // The prefix was stripped, and lacked its slash.
		}
		return v.overview(ctx)
	case "tasks":
		return v.list(ctx, KindTask)
	case "effects":
		return v.list(ctx, KindEffect)
	case "messages":
		return v.list(ctx, KindMessage)
	case "audit":
		return v.audit(ctx)
	case "doctor":
		return v.doctor(ctx)
	case "key":
		return v.key(ctx)
	case "confirm":
		return v.confirm(ctx)
	case "console.css", "icon.svg":
		http.ServeFileFS(v.w, v.r, consoleFiles, "console/"+v.page)
		return nil
	}
	return &consoleError{http.StatusNotFound, "The console has no such page."}
}

func (v *visit) allow(methods ...string) error {
	if slices.Contains(methods, v.r.Method) {
		return nil
	}
	v.w.Header().Set("Allow", strings.Join(methods, ", "))
	return &consoleError{http.StatusMethodNotAllowed, "This page takes only " + methods[0] + "."}
}

// redirect keeps the address relative. [http.Redirect] would resolve it against
// a path that may have lost its prefix.
func (v *visit) redirect(to string) error {
	v.w.Header().Set("Location", to)
	v.w.WriteHeader(http.StatusSeeOther)
	return nil
}

// consoleError is a refusal, worded for the visitor.
type consoleError struct {
	status  int
	message string
}

func (e *consoleError) Error() string { return e.message }

// statusOf is the HTTP status for an error. It logs those that are the server's.
func (v *visit) statusOf(err error) int {
	if refusal, ok := errors.AsType[*consoleError](err); ok {
		return refusal.status
	}
	if errors.Is(err, ErrInvalid) {
		return http.StatusBadRequest
	}
	if v.r.Context().Err() == nil {
		v.logger.ErrorContext(v.r.Context(), "semel: console page failed", "page", v.page, "error", err)
	}
	return http.StatusInternalServerError
}

func (v *visit) fail(err error) {
	status := v.statusOf(err)
	if v.render(status, http.StatusText(status), "error", consoleView{Problem: err.Error()}) != nil {
		http.Error(v.w, http.StatusText(status), status)
	}
}
