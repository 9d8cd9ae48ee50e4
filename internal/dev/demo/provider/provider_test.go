package provider_test

import (
	"testing"
	"time"

	"github.com/semel/semel"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/internal/dev/demo/provider"
)

func start(t *testing.T, fate provider.Fate) (*provider.Server, provider.Client) {
	t.Helper()
	server, err := provider.Start(provider.Config{Plan: func(provider.Call) provider.Fate { return fate }})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(server.Close)
	return server, provider.Client(server.URL())
}

func wantStatus(t *testing.T, client provider.Client, service string, want effect.Status) {
	t.Helper()
	if _, status, err := client.LookUp(t.Context(), service, "ref"); status != want || err != nil {
		t.Errorf("a lookup in %s gave %v, %v; want %v", service, status, err, want)
	}
}

func TestTheBooksShowWhatAMishapHidesFromTheCaller(t *testing.T) {
	for mishap, want := range map[provider.Mishap]struct {
		class  semel.Class
		status effect.Status
	}{
		provider.DropAfter: {semel.ClassUnknown, effect.Done}, provider.DropBefore: {semel.ClassUnknown, effect.Absent},
		provider.FailAfter: {semel.ClassUnknown, effect.Done}, provider.FailBefore: {semel.ClassUnknown, effect.Absent},
		provider.Refused: {semel.ClassDefinite, effect.Absent}, provider.Declined: {semel.ClassPermanent, effect.Absent},
	} {
		t.Run(string(mishap), func(t *testing.T) {
			_, client := start(t, provider.Fate{Mishap: mishap})
			_, err := client.Pay(t.Context(), "charges", "ref", provider.Order{})
			if class, _ := semel.Classify(err); err == nil || class != want.class {
				t.Errorf("the call gave %v, want the class %v", err, want.class)
			}
			wantStatus(t, client, "charges", want.status)
			wantStatus(t, client, "refunds", effect.Absent)
		})
	}
}

func TestACallThatIsRepeatedIsPaidAgainUnlessItIsDeduplicated(t *testing.T) {
	for deduplicate, want := range map[bool]int{false: 2, true: 1} {
		server, client := start(t, provider.Fate{Deduplicate: deduplicate})
		for range 2 {
			if _, err := client.Pay(t.Context(), "charges", "ref", provider.Order{Customer: "c"}); err != nil {
				t.Fatal(err)
			}
		}
		if payments := server.Payments(); len(payments) != want || server.Calls("charges", "c") != 2 {
			t.Errorf("with Deduplicate %v the payments are %+v", deduplicate, payments)
		}
	}
}

func TestAHiddenPaymentIsMissedOnce(t *testing.T) {
	server, client := start(t, provider.Fate{HiddenUntil: time.Now().Add(time.Hour)})
	if _, err := client.Pay(t.Context(), "charges", "ref", provider.Order{}); err != nil {
		t.Fatal(err)
	}
	wantStatus(t, client, "charges", effect.Absent)
	wantStatus(t, client, "charges", effect.Done)
	if stats := server.Stats(); stats.Lookups != 2 || stats.Missed != 1 {
		t.Errorf("the counts are %+v", stats)
	}
}
