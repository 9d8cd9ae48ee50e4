package eino

import (
	"context"
	"slices"
	"strings"

	"github.com/cloudwego/eino/adk"
	"github.com/cloudwego/eino/components/tool"
	"github.com/cloudwego/eino/schema"
)

// Eino has four forms of tool: plain or enhanced, and each whole or streamed. A stream
// is read to its end inside the step, since the tool is at work until then.

// result is what any of them returns, as it is stored.
type result struct {
	Text  string                  `json:"text,omitempty"`
	Parts []schema.ToolOutputPart `json:"parts,omitempty"`
}

// valid replaces the bytes that are not UTF-8, as a model's client would. Semel would refuse them.
func (r result) valid() result {
	r.Text, r.Parts = strings.ToValidUTF8(r.Text, "\uFFFD"), slices.Clone(r.Parts)
	for i := range r.Parts {
		r.Parts[i].Text = strings.ToValidUTF8(r.Parts[i].Text, "\uFFFD")
	}
	return r
}

func fromEnhanced(out *schema.ToolResult, err error) (result, error) {
	if out == nil {
		return result{}, err
	}
	return result{Parts: out.Parts}, err
}

func toEnhanced(r result, err error) (*schema.ToolResult, error) {
	if r.Text != "" {
		r.Parts = []schema.ToolOutputPart{{Type: schema.ToolPartTypeText, Text: r.Text}}
	}
	return &schema.ToolResult{Parts: r.Parts}, err
}

func (h *handler) WrapInvokableToolCall(_ context.Context, next adk.InvokableToolCallEndpoint, which *adk.ToolContext) (adk.InvokableToolCallEndpoint, error) {
	return func(ctx context.Context, arguments string, options ...tool.Option) (string, error) {
		out, err := h.run(ctx, which, arguments, func(ctx context.Context) (result, error) {
			text, err := next(ctx, arguments, options...)
			return result{Text: text}, err
		})
		return out.Text, err
	}, nil
}

func (h *handler) WrapStreamableToolCall(_ context.Context, next adk.StreamableToolCallEndpoint, which *adk.ToolContext) (adk.StreamableToolCallEndpoint, error) {
	return func(ctx context.Context, arguments string, options ...tool.Option) (*schema.StreamReader[string], error) {
		out, err := h.run(ctx, which, arguments, func(ctx context.Context) (result, error) {
			chunks, err := readAll(next(ctx, arguments, options...))
			return result{Text: strings.Join(chunks, "")}, err
		})
		return streamOf(out.Text, err)
	}, nil
}

func (h *handler) WrapEnhancedInvokableToolCall(_ context.Context, next adk.EnhancedInvokableToolCallEndpoint, which *adk.ToolContext) (adk.EnhancedInvokableToolCallEndpoint, error) {
	return func(ctx context.Context, arguments *schema.ToolArgument, options ...tool.Option) (*schema.ToolResult, error) {
		return toEnhanced(h.run(ctx, which, arguments.Text, func(ctx context.Context) (result, error) {
			return fromEnhanced(next(ctx, arguments, options...))
		}))
	}, nil
}

func (h *handler) WrapEnhancedStreamableToolCall(_ context.Context, next adk.EnhancedStreamableToolCallEndpoint, which *adk.ToolContext) (adk.EnhancedStreamableToolCallEndpoint, error) {
	return func(ctx context.Context, arguments *schema.ToolArgument, options ...tool.Option) (*schema.StreamReader[*schema.ToolResult], error) {
		return streamOf(toEnhanced(h.run(ctx, which, arguments.Text, func(ctx context.Context) (result, error) {
			chunks, err := readAll(next(ctx, arguments, options...))
			if err != nil {
				return result{}, err
			}
			return fromEnhanced(schema.ConcatToolResults(chunks))
		})))
	}, nil
}
