// Package console is the web console: its guards, routing, forms, templates and
// chart. admin.Console is its door. Since admin imports this package, the
// functions that fetch admin's records for each page are handed in as [Config.Pages].
package console

import (
	"context"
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

	"github.com/semel/semel/internal/request/httpwait"
)

// Config is what a console serves, and to whom.
type Config struct {
	Authorize func(*http.Request) (Access, error)
	Hosts     []string
	Logger    *slog.Logger
	// Pages are read with GET, and found by the last part of the path.
	Pages map[string]Page
	// Act takes the one form that changes anything. It is posted to "act".
	Act Page
	// Remedy says what to do about a reason.
	Remedy func(reason string) string
	// Invalid is the error that marks a visitor's mistake.
	Invalid error
}

// Access is what one visitor may do.
type Access struct {
	Actor    string
	ReadOnly bool
}

// A Page answers a visit. An error that it returns is shown to the visitor.
type Page func(context.Context, *Visit) error

type server struct {
	Config
	origins   *http.CrossOriginProtection
	templates *template.Template
	results   results
}

// New checks the config and parses the templates.
func New(config Config) (http.Handler, error) {
	s := &server{Config: config, origins: http.NewCrossOriginProtection()}
	s.Hosts = nil
	for _, host := range config.Hosts {
		if !isBareHost(host) {
			return nil, fmt.Errorf("semel: the console's host %q must be a bare name or IP address, with no scheme, port or wildcard", host)
		}
		s.Hosts = append(s.Hosts, strings.ToLower(host))
	}
	templates, err := parseTemplates(config.Remedy)
	if err != nil {
		return nil, err
	}
	s.templates = templates
	return s, nil
}

func isBareHost(host string) bool {
	if _, err := netip.ParseAddr(host); err == nil {
		return true
	}
	return host != "" && !strings.ContainsAny(host, ":/* ")
}

func (s *server) ServeHTTP(unbounded http.ResponseWriter, r *http.Request) {
	w := httpwait.NewWriter(unbounded, r, httpwait.Patience)
	defer w.Finish()
	header := w.Header()
	header.Set("Content-Security-Policy", "default-src 'none'; style-src 'self'; img-src 'self'; form-action 'self'; frame-ancestors 'none'; base-uri 'none'")
	header.Set("X-Content-Type-Options", "nosniff")
	header.Set("Referrer-Policy", "same-origin")
	header.Set("Cache-Control", "no-store")

	if !s.knowsHost(r) {
		http.Error(w, "The console does not answer to this host name. Add it to ConsoleConfig.Hosts, or pass it to semel ui --host.", http.StatusForbidden)
		return
	}
	if s.origins.Check(r) != nil {
		http.Error(w, "The request came from another site.", http.StatusForbidden)
		return
	}
	access, err := s.Authorize(r)
	if err != nil {
		s.Logger.InfoContext(r.Context(), "semel: console access refused", "error", err)
		http.Error(w, "You may not use this console.", http.StatusForbidden)
		return
	}
	access.ReadOnly = access.ReadOnly || access.Actor == ""
	v := &Visit{server: s, w: w, r: r, Access: access}
	_, v.page = path.Split(r.URL.Path)
	if err := s.route(v); err != nil {
		v.fail(err)
	}
}

func (s *server) knowsHost(r *http.Request) bool {
	host := strings.ToLower((&url.URL{Host: r.Host}).Hostname())
	if host == "localhost" || slices.Contains(s.Hosts, host) {
		return true
	}
	ip, err := netip.ParseAddr(host)
	if err != nil {
		return false
	}
	local, ok := r.Context().Value(http.LocalAddrContextKey).(*net.TCPAddr)
	return ip.IsLoopback() || ok && local.AddrPort().Addr().Unmap() == ip
}

// readTimeout keeps a slow page from holding a connection that the workers of
// the same pool need.
const readTimeout = 30 * time.Second

// route goes by the last part of the path alone, so the prefix does not matter.
func (s *server) route(v *Visit) error {
	if v.page == "act" {
		return s.act(v)
	}
	if err := v.allow(http.MethodGet, http.MethodHead); err != nil {
		return err
	}
	form, err := url.ParseQuery(v.r.URL.RawQuery)
	if err != nil {
		return fmt.Errorf("%w: %w", s.Invalid, err)
	}
	v.Form = form
	switch v.page {
	case "":
		if asked, err := url.ParseRequestURI(v.r.RequestURI); err == nil && asked.Path != "" && !strings.HasSuffix(asked.Path, "/") {
			return v.Redirect("./" + path.Base(asked.EscapedPath()) + "/") // The prefix was stripped, and lacked its slash.
		}
	case "result":
		return v.showResult()
	case "console.css", "icon.svg":
		http.ServeFileFS(v.w, v.r, files, "pages/"+v.page)
		return nil
	}
	page, found := s.Pages[v.page]
	if !found {
		return Refuse(http.StatusNotFound, "The console has no such page.")
	}
	ctx, cancel := context.WithTimeout(v.r.Context(), readTimeout)
	defer cancel()
	return page(ctx, v)
}

func (s *server) act(v *Visit) error {
	if err := v.allow(http.MethodPost); err != nil {
		return err
	}
	if err := v.MayAct(); err != nil {
		return err
	}
	if err := v.readPostedForm(); err != nil {
		return err
	}
	return s.Act(v.r.Context(), v)
}
