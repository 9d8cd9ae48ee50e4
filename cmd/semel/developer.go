package main

import "github.com/spf13/cobra"

func developerCommands(*servers) []*cobra.Command { return nil }
