package httpserve

import (
	"crypto/sha256"
	"io"
	"maps"
	"mime/multipart"
	"net/url"
	"slices"
	"strconv"

	"github.com/semel/semel/internal/kit/digest"
	"github.com/semel/semel/internal/request/httpbody"
)

// parsedParts returns bytes that are equal for two forms with the same fields and files.
func parsedParts(form *multipart.Form) []byte {
	if form == nil {
		return nil
	}
	fields := []string{url.Values(form.Value).Encode()}
	for _, name := range slices.Sorted(maps.Keys(form.File)) {
		for _, file := range form.File[name] {
			fields = append(fields, name, file.Filename, httpbody.Type(file.Header.Get("Content-Type")), fileDigest(file))
		}
	}
	return []byte(digest.Hex("semel/parsed-form/v1", fields...))
}

// fileDigest falls back on the size, since outer middleware may have moved the file away.
func fileDigest(header *multipart.FileHeader) string {
	if file, err := header.Open(); err == nil {
		defer file.Close()
		hash := sha256.New()
		if _, err := io.Copy(hash, file); err == nil {
			return string(hash.Sum(nil))
		}
	}
	return strconv.FormatInt(header.Size, 10)
}
