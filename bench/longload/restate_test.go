package main

import (
	"net"
	"testing"
)

func TestRestateIsRefusedBesideAnyOtherInterface(t *testing.T) {
	loopback := net.Interface{Name: "lo", Flags: net.FlagLoopback | net.FlagUp}
	if err := onlyLoopback([]net.Interface{loopback}); err != nil {
		t.Error(err)
	}
	for _, interfaces := range [][]net.Interface{nil, {loopback, {Name: "eth0", Flags: net.FlagUp}}, {{Name: "down"}, loopback}} {
		if onlyLoopback(interfaces) == nil {
			t.Errorf("it would start beside %v", interfaces)
		}
	}
}
