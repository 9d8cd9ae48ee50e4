package eino

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"

	"github.com/cloudwego/eino/adk"
	"github.com/cloudwego/eino/components/model"
	"github.com/cloudwego/eino/schema"

	"github.com/semel/semel"
	"github.com/semel/semel/effect"
)

func (h *handler) WrapModel(ctx context.Context, inner model.BaseChatModel, _ *adk.ModelContext) (model.BaseChatModel, error) {
	return storedModel{inner: inner, run: h.runOf(ctx), limit: h.cfg.ModelLimit, narrates: h.cfg.Progress}, nil
}

// storedModel makes a step of each call.
type storedModel struct {
	inner    model.BaseChatModel
	run      *agentRun
	limit    effect.Limit
	narrates bool
}

func (m storedModel) newNarrator() *narrator {
	if !m.narrates {
		return nil
	}
	return &narrator{stream: m.run.name}
}

func (m storedModel) Generate(ctx context.Context, input []*schema.Message, options ...model.Option) (*schema.Message, error) {
	return m.ask(ctx, input, options, func(ctx context.Context) (*schema.Message, error) {
		message, err := m.inner.Generate(ctx, input, options...)
		if err != nil {
			return nil, err
		}
		return message, m.newNarrator().say(ctx, message)
	})
}

// Stream gives nothing until the reply is stored, or the handler could act on a part that a rerun would not get.
func (m storedModel) Stream(ctx context.Context, input []*schema.Message, options ...model.Option) (*schema.StreamReader[*schema.Message], error) {
	return streamOf(m.ask(ctx, input, options, func(ctx context.Context) (*schema.Message, error) {
		stream, err := m.inner.Stream(ctx, input, options...)
		if err != nil {
			return nil, err
		}
		narrator := m.newNarrator()
		chunks, err := readAll(schema.StreamReaderWithConvert(stream, func(chunk *schema.Message) (*schema.Message, error) {
			return chunk, narrator.say(ctx, chunk)
		}), nil)
		switch {
		case err != nil:
			return nil, err
		case ctx.Err() != nil: // A stream may take that for its end.
			return nil, ctx.Err()
		case len(chunks) == 0:
			return nil, nil
		}
		return schema.ConcatMessages(chunks)
	}))
}

func (m storedModel) ask(ctx context.Context, input []*schema.Message, options []model.Option, generate func(context.Context) (*schema.Message, error)) (*schema.Message, error) {
	question, err := questionOf(input)
	if err != nil {
		return nil, semel.Permanent(fmt.Errorf("semel: the messages of agent %s: %w", m.run.name, err))
	}
	stored, label, err := effect.Ask(ctx, m.limit, m.run.name, question, func(ctx context.Context) (reply, error) {
		message, err := generate(ctx)
		switch {
		case err != nil:
			return reply{}, err
		case message == nil:
			return reply{}, errors.New("the model gave no message")
		}
		return replyOf(message), nil
	})
	if err != nil {
		return nil, err
	}
	message, err := stored.restore()
	if err != nil {
		return nil, semel.Permanent(fmt.Errorf("semel: a stored reply of agent %s: %w", m.run.name, err))
	}
	m.run.beginTurn(label, message.ToolCalls, model.GetCommonOptions(nil, options...))
	return message, m.newNarrator().announce(ctx, message.ToolCalls)
}

// questionOf leaves out what differs from run to run, such as the ids that Eino gives to messages.
func questionOf(input []*schema.Message) ([]byte, error) {
	bare := make([]schema.Message, len(input))
	for i, message := range input {
		if message != nil {
			bare[i] = *message
			bare[i].Extra, bare[i].ResponseMeta = nil, nil
		}
	}
	return json.Marshal(bare)
}

func readAll[T any](stream *schema.StreamReader[T], err error) (chunks []T, _ error) {
	if err != nil {
		return nil, err
	}
	defer stream.Close()
	for {
		chunk, err := stream.Recv()
		if err == io.EOF { //nolint:errorlint // An error that wraps it tells of a broken connection.
			return chunks, nil
		}
		if err != nil {
			return nil, err
		}
		chunks = append(chunks, chunk)
	}
}

func streamOf[T any](whole T, err error) (*schema.StreamReader[T], error) {
	if err != nil {
		return nil, err
	}
	return schema.StreamReaderFromArray([]T{whole}), nil
}
