package main

import (
	"strconv"
	"strings"
	"time"

	"github.com/semel/semel/internal/dev/demo/provider"
	"github.com/semel/semel/internal/testing/programs"
)

// visitTime is how long a visit takes.
const visitTime = 100 * time.Millisecond

// The calls to each service go round a cycle, so that even a short run meets every mishap.
var mishaps = [24]provider.Mishap{3: provider.DropAfter, 11: provider.Refused, 19: provider.DropBefore}

// startProvider starts the outside world. Now and then it refuses a call, or hangs up
// before or after acting on it.
func startProvider(desk *helpdesk) (*provider.Server, error) {
	turns, recovered := map[service]int{}, map[string]bool{}
	return provider.Start(provider.Config{Tools: []string{string(tipTool)}, Plan: func(c provider.Call) provider.Fate {
		to := service(c.Service)
		switch {
		case to == probeNotes && !recovered[c.Customer]:
			return provider.Fate{Mishap: provider.Throttled}
		case to == recoveryNotes:
			recovered[c.Customer] = true
			return provider.Fate{}
		case (to == signalNotes || to == mailboxNotes) && c.Nth == 1:
			n, step, _ := customerOf(c) // The checker reports one that is wrong.
			desk.ask(question{programs.Question{Name: step, IsMailbox: to == mailboxNotes}, n})
			return provider.Fate{}
		case to == tipTool, to == bookingService, strings.HasPrefix(c.Service, "notes/"):
			return provider.Fate{}
		case strings.HasPrefix(c.Service, "visits/"):
			return provider.Fate{Delay: visitTime}
		case time.Since(c.Deadline) > settle:
			// The settle time is a promise about the provider, so it keeps it, even
			// for a caller that was frozen with its request half sent.
			return provider.Fate{Mishap: provider.Refused}
		}
		turns[to]++
		fate := provider.Fate{Mishap: mishaps[turns[to]%len(mishaps)], Deduplicate: to == mails}
		if fate.Mishap == provider.DropAfter && to != blindActs {
			// This is within the settle time, so the task runs again while the outcome is unknown.
			fate.HiddenUntil = c.Deadline.Add(settle / 2)
		}
		return fate
	}})
}

// customerOf returns the number of a call's task or play, and for a generated agent its step.
func customerOf(c provider.Call) (n int, step string, err error) {
	number, step, _ := strings.Cut(c.Customer, " ")
	n, err = strconv.Atoi(number)
	return n, step, err
}

// entry is a line of the provider's log: something that it did, or a visit.
type entry struct {
	request
	id   int64
	at   time.Time
	step string
}

// providerLog has the entries of each service by their number, oldest first.
type providerLog map[service]map[int][]entry

// total counts a service's entries.
func (l providerLog) total(s service) (entries int) {
	for _, some := range l[s] {
		entries += len(some)
	}
	return entries
}

func (r *rig) gatherProviderLog() (providerLog, error) {
	log := providerLog{}
	for _, p := range r.provider.Payments() {
		n, step, err := customerOf(p.Call)
		if err != nil {
			return nil, err
		}
		to := service(p.Service)
		if log[to] == nil {
			log[to] = map[int][]entry{}
		}
		log[to][n] = append(log[to][n], entry{request{n, p.Cents}, p.ID, p.At, step})
	}
	return log, nil
}
