//go:build format1

package main

import (
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/semel/semel/consumer"
)

func extendConfig(*consumer.Config) {}

func extendDoors(map[string]door, *pgxpool.Pool) error { return nil }
