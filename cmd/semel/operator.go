package main

import (
	"context"
	"errors"

	"github.com/spf13/cobra"

	"github.com/semel/semel/admin"
)

// The exit statuses of the operator's commands, after 1 for a failure and exitUsage.
const (
	exitAttention = 3 // it ran, and something is left for a person
	exitNoMatch   = 4 // there is no such key, or the filter selects nothing
)

func operatorCommands(s *servers) []*cobra.Command {
	return []*cobra.Command{
		statusCommand(s), inspectCommand(s), listCommand(s), doctorCommand(s), versionCommand(),
		pauseCommand(s), resumeCommand(s), redriveCommand(s), discardCommand(s), abandonCommand(s),
		signalCommand(s), sendCommand(s), cancelCommand(s), stateCommand(s), scheduleCommand(s),
		resolveCommand(s), approveCommand(s), rejectCommand(s), acknowledgeCommand(s),
		retryCommand(s), dropCommand(s), republishCommand(s), recoverCommand(s), eraseCommand(s),
	}
}

// operate connects and calls fn. Without a noBroker it leaves NATS alone, so
// that most commands work while it is down. Otherwise noBroker is told of a
// failure to connect, and may let it pass.
func (s *servers) operate(ctx context.Context, noBroker func(error) error, fn func(*admin.Admin) error) error {
	pool, err := s.postgres(ctx)
	if err != nil {
		return err
	}
	defer pool.Close()
	config := admin.Config{Pool: pool, Schema: s.schema}
	if noBroker != nil {
		if js, err := s.jetStream(); err == nil {
			defer js.Conn().Close()
			config.JetStream = js
		} else if err := noBroker(err); err != nil {
			return err
		}
	}
	a, err := admin.New(config)
	if err != nil {
		return &exitError{exitUsage, err}
	}
	if err = fn(a); errors.Is(err, admin.ErrInvalid) {
		return &exitError{exitUsage, err}
	}
	return err
}
