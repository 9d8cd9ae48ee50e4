package worker

import (
	"bytes"
	"context"
	"errors"
	"strconv"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/bench/internal/job"
	"github.com/semel/semel/consumer"
)

// handleStress adds the handler of job.Stress, in the mode that the orders have.
func (p *process) handleStress(w *consumer.Worker) {
	if p.Kind == SemelBatch {
		consumer.HandleBatch(w, job.StressSubject, stressAll, p.commitMode()...)
		return
	}
	consumer.Handle(w, job.StressSubject, stress, p.commitMode()...)
}

func stress(_ context.Context, _ pgx.Tx, task *consumer.Task[job.Stress]) ([]byte, error) {
	if task.Attempt <= task.Data.Failures {
		return nil, errors.New("this attempt was meant to fail")
	}
	for i := range task.Data.Emits {
		task.Emit(strconv.Itoa(i), job.EventSubject, filler(task.Data.EmitBytes))
	}
	return filler(task.Data.ResultBytes), nil
}

func stressAll(ctx context.Context, tx pgx.Tx, tasks []*consumer.Task[job.Stress]) ([][]byte, error) {
	var results [][]byte
	for _, task := range tasks {
		result, err := stress(ctx, tx, task)
		if err != nil {
			return nil, err
		}
		results = append(results, result)
	}
	return results, nil
}

// filler writes to every page, so that all of it is resident.
func filler(size int) []byte { return bytes.Repeat([]byte{'x'}, size) }
