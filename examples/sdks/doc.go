// Package sdks holds the examples and tests that need a vendor's SDK. It is a
// module of its own, so that a program which imports Semel downloads none of them.
package sdks
