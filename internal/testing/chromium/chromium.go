// Package chromium starts a real browser for a test.
package chromium

import (
	"context"
	"testing"

	"github.com/chromedp/chromedp"

	"github.com/semel/semel/internal/testing/testenv"
)

// Tab returns the context of one headless tab, which ends with the test.
func Tab(t *testing.T, width, height int) context.Context {
	// The sandbox does not start as root, or in most containers. By default a page
	// that has loaded but is not yet painted ignores clicks.
	options := append(chromedp.DefaultExecAllocatorOptions[:], chromedp.NoSandbox, chromedp.Flag("allow-pre-commit-input", true),
		chromedp.IgnoreCertErrors, chromedp.WindowSize(width, height), chromedp.WSURLReadTimeout(testenv.Timeout))
	ctx, cancel := context.WithTimeout(context.Background(), 8*testenv.Timeout)
	t.Cleanup(cancel)
	ctx, cancel = chromedp.NewExecAllocator(ctx, options...)
	t.Cleanup(cancel)
	ctx, cancel = chromedp.NewContext(ctx)
	t.Cleanup(cancel)
	return ctx
}
