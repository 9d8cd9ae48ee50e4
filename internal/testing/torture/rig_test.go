package main

import (
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/fstest"
	"time"
)

func TestASlowRecoveryIsAViolationUnlessAServerWasAway(t *testing.T) {
	healed := time.Now()
	at := func(d time.Duration) time.Time { return healed.Add(d) }
	late := resumeBound + 3*time.Second
	for name, c := range map[string]struct {
		resumed, caughtUp time.Time
		outages           []span
		want              string
	}{
		"in time":        {at(resumeBound), at(catchUpBound), nil, ""},
		"never":          {time.Time{}, healed, nil, "never resumed"},
		"late":           {at(late), healed, nil, "resumed only"},
		"behind":         {healed, at(catchUpBound + time.Second), nil, "finished only in 91.0 s, with the row of task 7"},
		"in an outage":   {at(late), healed, []span{{at(time.Second), at(5 * time.Second)}}, ""},
		"outages inside": {at(late), healed, []span{{at(time.Second), at(3 * time.Second)}, {at(time.Second), at(3 * time.Second)}}, "resumed only"},
		"outages beside": {at(late), healed, []span{{at(late), at(2 * late)}, {at(-late), at(time.Second)}}, "resumed only"},
	} {
		h := healing{fault: &fault{kind: kinds[0]}, at: healed, resumed: c.resumed, caughtUp: trace{at: c.caughtUp, task: 7}}
		got := strings.Join(recoveries{healings: []healing{h}, outages: c.outages}.violations(), "\n")
		if (got == "") != (c.want == "") || !strings.Contains(got, c.want) {
			t.Errorf("%s: the checker says %q, want %q", name, got, c.want)
		}
	}
}

func TestAMirrorPutsAStoreBackAndCopiesOnlyWhatChanged(t *testing.T) {
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	store, backup := t.TempDir(), t.TempDir()
	in := func(name string) string { return filepath.Join(store, name) }
	files := fstest.MapFS{"msgs/1.blk": {Data: []byte("full")}, "msgs/2.blk": {Data: []byte("open")}, "obs/state": {Data: []byte("acks")}}
	must(os.CopyFS(store, files))
	must(mirror(store, backup))

	must(os.WriteFile(in("msgs/2.blk"), []byte("open, and more"), 0o600))
	must(os.WriteFile(in("msgs/3.blk"), []byte("new"), 0o600))
	must(os.RemoveAll(in("obs")))
	// A change that keeps the size and the time shows whether the file is copied.
	full, err := os.Stat(in("msgs/1.blk"))
	must(err)
	files["msgs/1.blk"].Data = []byte("kept")
	must(os.WriteFile(in("msgs/1.blk"), files["msgs/1.blk"].Data, 0o600))
	must(os.Chtimes(in("msgs/1.blk"), time.Time{}, full.ModTime()))
	must(mirror(backup, store))

	names, err := fs.Glob(os.DirFS(store), "*/*")
	must(err)
	if len(names) != len(files) {
		t.Errorf("the store has %v", names)
	}
	for name, file := range files {
		if got, err := os.ReadFile(in(name)); err != nil || string(got) != string(file.Data) {
			t.Errorf("%s has %q, want %q: %v", name, got, file.Data, err)
		}
	}
}

func TestAThousandFaultsHaveEachKindFiveTimes(t *testing.T) {
	counts := map[*kind]int{}
	for _, f := range plan(1, 1000, kinds) {
		counts[f.kind]++
	}
	for _, k := range kinds {
		if counts[k] != k.weight || k.weight < 5 {
			t.Errorf("%s: %d faults, and its weight is %d", k.name, counts[k], k.weight)
		}
	}
}
