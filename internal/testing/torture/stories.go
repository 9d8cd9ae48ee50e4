package main

import (
	"context"
	"encoding/json"
	"math/rand/v2"
	"strconv"
	"strings"
	"time"

	waits "github.com/semel/semel/await"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/progress"
	"github.com/semel/semel/tasks"
)

// A story streams random words from a memo, sleeps, and commits its text. Its title is
// another in each run, so its reader, who keeps reconnecting, must take the words again.
var stories = &scenario{
	name: "stories", perShare: 1,
	tables: `CREATE TABLE stories (n integer NOT NULL, text text NOT NULL)`,
	newPlayer: func(r *rig) player {
		client, err := tasks.New(tasks.Config{Pool: r.pool})
		return &storyReader{rig: r, client: client, err: err}
	},
}

const storySubject = "tasks.desk.story"

func tellStory(ctx context.Context, t *consumer.LongTask[task]) (struct{}, error) {
	say := func(ctx context.Context, words int) (said string, err error) {
		for ; words > 0 && err == nil; words-- {
			word := strconv.Itoa(rand.IntN(1e6)) + " "
			said, err = said+word, progress.Write(ctx, "story", word)
			time.Sleep(20 * time.Millisecond)
		}
		return said, err
	}
	title, err := say(ctx, 1)
	if err != nil {
		return struct{}{}, err
	}
	body, err := effect.Memo(ctx, "body", func(ctx context.Context) (string, error) { return say(ctx, 10) })
	if err == nil {
		err = waits.Sleep(ctx, "suspense", nap)
	}
	if err != nil {
		return struct{}{}, err
	}
	end, err := say(ctx, 1)
	if err != nil {
		return struct{}{}, err
	}
	return struct{}{}, insert(ctx, t, `INSERT INTO stories VALUES ($1, $2)`, t.Data.N, title+body+end)
}

type storyReader struct {
	*rig
	client *tasks.Client
	err    error
	read   notebook[reading]
}

// reading is what a reader has made of its events.
type reading struct {
	words  []string
	lastID string
	ended  bool
	// misplaced counts the events that had no place in its list.
	resets, misplaced int
}

func (s *storyReader) play(ctx context.Context, n int) error {
	if s.err != nil {
		return s.err
	}
	key := "story-" + strconv.Itoa(n)
	if err := s.send(ctx, letter{subject: storySubject, key: key, n: n}); err != nil {
		return err
	}
	var got reading
	for !got.ended {
		err := insist(ctx, func(ctx context.Context) error {
			for event, err := range s.client.Follow(ctx, key, got.lastID) {
				if err != nil {
					return err
				}
				if got.apply(event); rand.IntN(8) == 0 {
					break
				}
			}
			return nil
		})
		if err != nil {
			return err
		}
	}
	s.read.write(n, got)
	return nil
}

func (r *reading) apply(event tasks.Event) {
	var word string
	switch r.lastID = event.ID; {
	case event.State != nil:
		r.ended = event.Kind == tasks.EventResult
	case event.Kind == tasks.EventReset && event.Index <= len(r.words):
		r.words = r.words[:event.Index]
		r.resets++
	case event.Index == len(r.words) && json.Unmarshal(event.Value, &word) == nil:
		r.words = append(r.words, word)
	default:
		r.misplaced++
	}
}

type storyRow struct {
	N    int
	Text string
}

func (s *storyReader) judge(ctx context.Context, plays int, _ providerLog, v *verdict) error {
	rows, err := rowsByNumber(ctx, s.rig, `SELECT n, text FROM stories`, func(r storyRow) int { return r.N })
	if err != nil {
		return err
	}
	reset := 0
	for n := range plays {
		v.judgeStory(n, rows[n], s.read.pages[n])
		reset += min(s.read.pages[n].resets, 1)
	}
	v.saw("Readers of progress that were reset by a rerun", reset)
	return nil
}

func (v *verdict) judgeStory(n int, rows []storyRow, got reading) {
	if text := strings.Join(got.words, ""); v.committedOnce("story", n, len(rows)) && (text != rows[0].Text || got.misplaced > 0) {
		v.violated(following, "story", n, "it committed %q, and its reader has %q, with %d events out of place", rows[0].Text, text, got.misplaced)
	}
}
