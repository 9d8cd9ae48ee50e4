//go:build unix

package devservers

import (
	"archive/zip"
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

// archive packs the installed server the way that the published ones are packed.
// Its libraries and shared files are links, which keeps it small.
func archive(t *testing.T) []byte {
	t.Helper()
	bin, tree := installed(t), t.TempDir()
	must(t, os.Mkdir(filepath.Join(tree, "bin"), 0o755))
	for _, name := range []string{"initdb", "postgres", "pg_ctl"} {
		program, err := os.ReadFile(filepath.Join(bin, name))
		must(t, err)
		must(t, os.WriteFile(filepath.Join(tree, "bin", name), program, 0o755))
	}
	members := []string{"bin"}
	for _, name := range []string{"lib", "lib64", "share"} {
		must(t, os.Symlink(filepath.Join(filepath.Dir(bin), name), filepath.Join(tree, name)))
		members = append(members, name)
	}
	var jar bytes.Buffer
	zipper := zip.NewWriter(&jar)
	member, err := zipper.CreateHeader(&zip.FileHeader{Name: "postgres.txz"})
	must(t, err)
	tar := exec.Command("tar", append([]string{"-cJf", "-", "-C", tree}, members...)...)
	tar.Env = append(os.Environ(), "XZ_OPT=-0")
	tar.Stdout, tar.Stderr = member, os.Stderr
	must(t, errors.Join(tar.Run(), zipper.Close()))
	return jar.Bytes()
}

// mirror points the download at a local server, and at an empty cache.
func mirror(t *testing.T, handler http.HandlerFunc) (server *httptest.Server, cache string) {
	t.Helper()
	server, cache = httptest.NewServer(handler), openTempDir(t)
	t.Cleanup(server.Close)
	t.Setenv(EnvMirror, server.URL+"/")
	t.Setenv(EnvCache, cache)
	t.Setenv("TMPDIR", openTempDir(t)) // The library leaves a log file there.
	return server, cache
}

func serveJar(jar, checksummed []byte) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		if strings.HasSuffix(r.URL.Path, ".sha256") {
			_, _ = fmt.Fprintf(w, "%x", sha256.Sum256(checksummed))
		} else {
			_, _ = w.Write(jar)
		}
	}
}

func TestDownloadedServer(t *testing.T) {
	jar := archive(t)
	server, cache := mirror(t, serveJar(jar, jar))
	var notes []string
	opts := PostgresOptions{
		Source: SourceDownload, Settings: checkedSettings,
		Progress: func(note string) { notes = append(notes, note) },
	}
	checkOwnServer(t, startPostgres(t, opts))

	server.Close()
	bin, err := downloadBinaries(t.Context(), opts)
	must(t, err)
	entries, err := os.ReadDir(cache)
	must(t, err)
	if !strings.HasPrefix(bin, cache) || len(entries) != 1 || len(notes) != 1 {
		t.Fatalf("want one download into the cache; got %s, %v and %q", bin, entries, notes)
	}
}

func TestABadDownloadIsNotKept(t *testing.T) {
	var truncated bytes.Buffer
	zipper := zip.NewWriter(&truncated)
	_, err := zipper.Create("postgres.txz")
	must(t, errors.Join(err, zipper.Close()))
	for want, handler := range map[string]http.HandlerFunc{
		"checksums do not match": serveJar([]byte("changed"), []byte("published")),
		"not a valid zip":        serveJar([]byte("<html>"), []byte("<html>")),
		"unable to extract":      serveJar(truncated.Bytes(), truncated.Bytes()),
	} {
		_, cache := mirror(t, handler)
		_, err := StartPostgres(t.Context(), PostgresOptions{Source: SourceDownload})
		wantError(t, err, want)
		wantEmpty(t, cache)
	}
}

func TestAStalledDownloadCanBeCancelled(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	_, cache := mirror(t, func(w http.ResponseWriter, r *http.Request) {
		cancel()
		<-t.Context().Done()
		http.NotFound(w, r)
	})
	if _, err := StartPostgres(ctx, PostgresOptions{Source: SourceDownload}); !errors.Is(err, context.Canceled) {
		t.Fatalf("got %v", err)
	}
	wantEmpty(t, cache)
}

func TestWithNoSourceTheErrorSaysWhatToInstall(t *testing.T) {
	mirror(t, http.NotFound)
	t.Setenv(EnvSource, "")
	t.Setenv(EnvBin, t.TempDir())
	// The directory rules Docker out, so that no engine is asked for an image.
	_, err := StartPostgres(t.Context(), PostgresOptions{Own: true, Dir: t.TempDir()})
	wantError(t, err, "installed: "+EnvBin, "docker: ", "download: no version found", "apt install postgresql", EnvURL)
}
