package main

import (
	"fmt"
	"runtime"
	"runtime/debug"

	"github.com/spf13/cobra"

	"github.com/semel/semel/internal/schema"
)

type versionInfo struct {
	Version string `json:"version"`
	Go      string `json:"go"`
	// Schema is the oldest schema version that this build runs on.
	Schema int `json:"schema"`
}

func versionCommand() *cobra.Command {
	var asJSON bool
	cmd := &cobra.Command{
		Use:   "version",
		Short: "Print this build's version, and the schema version it needs",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			v := versionInfo{Version: "(devel)", Go: runtime.Version(), Schema: schema.Current}
			if build, ok := debug.ReadBuildInfo(); ok && build.Main.Version != "" {
				v.Version = build.Main.Version
			}
			if asJSON {
				return printJSON(cmd.OutOrStdout(), v)
			}
			_, err := fmt.Fprintf(cmd.OutOrStdout(), "semel %s, built with %s, needs schema version %d\n", v.Version, v.Go, v.Schema)
			return err
		},
	}
	addJSONFlag(cmd, &asJSON)
	return cmd
}
