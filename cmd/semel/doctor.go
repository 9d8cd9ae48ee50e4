package main

import (
	"strings"

	"github.com/spf13/cobra"

	"github.com/semel/semel/admin"
	"github.com/semel/semel/internal/kit/text"
)

func doctorCommand(s *servers) *cobra.Command {
	var asJSON, strict bool
	cmd := &cobra.Command{
		Use:   "doctor",
		Short: "Check Postgres and NATS for what would weaken a guarantee",
		Long: `Check Postgres, and the streams and durables that this schema's workers use, for
what would weaken a guarantee. It changes nothing, and exits with status 3 if it
finds a problem. Run it as the workers' database role, to see their settings.`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			var brokerErr error
			tolerate := func(err error) error { brokerErr = err; return nil }
			return s.operate(cmd.Context(), tolerate, func(a *admin.Admin) error {
				findings, err := a.Doctor(cmd.Context())
				if err != nil {
					return err
				}
				counts := map[admin.Severity]int{}
				for i := range findings {
					f := &findings[i]
					if f.Check == "broker" && f.Severity != admin.OK && brokerErr != nil {
						f.Severity, f.Message = admin.Problem, brokerErr.Error()
					}
					counts[f.Severity]++
				}
				if asJSON {
					err = printJSON(cmd.OutOrStdout(), findings)
				} else {
					err = findingsSheet(findings, counts).print(cmd.OutOrStdout())
				}
				if err == nil && (counts[admin.Problem] > 0 || strict && counts[admin.Warning] > 0) {
					return &exitError{status: exitAttention}
				}
				return err
			})
		},
	}
	addJSONFlag(cmd, &asJSON)
	cmd.Flags().BoolVar(&strict, "strict", false, "exit with status 3 for a warning too")
	return cmd
}

func findingsSheet(findings []admin.Finding, counts map[admin.Severity]int) *sheet {
	s := newSheet()
	for _, f := range findings {
		if s.row(strings.ToUpper(string(f.Severity)), f.About+": "+f.Message); f.Fix != "" {
			s.row(" ", "Fix: "+f.Fix)
		}
	}
	s.section(text.Count(counts[admin.Problem], "problem") + ", " + text.Count(counts[admin.Warning], "warning") + ".")
	return s
}
