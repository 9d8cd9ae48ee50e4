package main

import "github.com/spf13/cobra"

// developerCommands are those for trying Semel out and for building on it.
func developerCommands(s *servers) []*cobra.Command {
	return []*cobra.Command{demoCommand(), demoWorkerCommand(), devCommand(s), migrateCommand(s), submitCommand(s), relayCommand(s)}
}
