package main

import (
	"strconv"
	"strings"
	"time"

	"github.com/semel/semel/internal/dev/demo/provider"
)

// visitTime is how long a visit takes.
const visitTime = 100 * time.Millisecond

// The calls to each service go round a cycle, so that even a short run meets every mishap.
var mishaps = [24]provider.Mishap{3: provider.DropAfter, 11: provider.Refused, 19: provider.DropBefore}

// startProvider starts the outside world. Now and then it refuses a call, or hangs up
// before or after acting on it.
func startProvider() (*provider.Server, error) {
	turns := map[service]int{}
	return provider.Start(provider.Config{Tools: []string{string(tipTool)}, Plan: func(c provider.Call) provider.Fate {
		to := service(c.Service)
		switch {
		case to == tipTool, to == bookingService:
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
		if fate.Mishap == provider.DropAfter {
			// This is within the settle time, so the task runs again while the outcome is unknown.
			fate.HiddenUntil = c.Deadline.Add(settle / 2)
		}
		return fate
	}})
}

// entry is a line of the provider's log: something that it did, or a visit.
type entry struct {
	request
	id int64
	at time.Time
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
		n, err := strconv.Atoi(p.Customer)
		if err != nil {
			return nil, err
		}
		to := service(p.Service)
		if log[to] == nil {
			log[to] = map[int][]entry{}
		}
		log[to][n] = append(log[to][n], entry{request{n, p.Cents}, p.ID, p.At})
	}
	return log, nil
}
