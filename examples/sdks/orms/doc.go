// Package orms has only tests. They put GORM and sqlx through the crash drill, by way of package sqltx.
package orms
