package eino

import (
	"bytes"
	"encoding/gob"
	"fmt"
	"maps"
	"reflect"
	"slices"

	"github.com/cloudwego/eino/adk"
	"github.com/cloudwego/eino/schema"
)

// reply is a model's message as it is stored.
type reply struct {
	Message schema.Message `json:"message"`
	// Typed has the extras whose types JSON would change. A provider's client asserts those
	// types when it sends the message back, and registers them with gob for Eino's checkpoints.
	Typed []typedExtra `json:"typed,omitempty"`
}

type typedExtra struct {
	// In is an index into extrasOf.
	In  int    `json:"in"`
	Key string `json:"key"`
	Gob []byte `json:"gob"`
}

// extrasOf lists the maps in which a provider keeps its own values.
func extrasOf(message *schema.Message) []*map[string]any {
	all := []*map[string]any{&message.Extra}
	for i := range message.ToolCalls {
		all = append(all, &message.ToolCalls[i].Extra)
	}
	for i := range message.AssistantGenMultiContent {
		all = append(all, &message.AssistantGenMultiContent[i].Extra)
	}
	return all
}

func replyOf(message *schema.Message) reply {
	r := reply{Message: *message}
	r.Message.ToolCalls = slices.Clone(message.ToolCalls)
	r.Message.AssistantGenMultiContent = slices.Clone(message.AssistantGenMultiContent)
	id := adk.GetMessageID(message)
	for i, extra := range extrasOf(&r.Message) {
		*extra = maps.Clone(*extra)
		for _, key := range slices.Sorted(maps.Keys(*extra)) {
			switch value := (*extra)[key].(type) {
			case nil, bool, float64:
			case string:
				if id != "" && value == id { // It is random, and the names of steps come from the reply.
					delete(*extra, key)
				}
			default:
				if data, whole := toGob(value); whole {
					r.Typed = append(r.Typed, typedExtra{In: i, Key: key, Gob: data})
					(*extra)[key] = nil
				}
			}
		}
	}
	return r
}

func (r reply) restore() (*schema.Message, error) {
	extras := extrasOf(&r.Message)
	for _, typed := range r.Typed {
		value, err := fromGob(typed.Gob)
		if err != nil {
			return nil, fmt.Errorf("its extra %q: %w", typed.Key, err)
		}
		(*extras[typed.In])[typed.Key] = value
	}
	adk.EnsureMessageID(&r.Message)
	return &r.Message, nil
}

// toGob reports whether gob gives the value back as it is.
func toGob(value any) (data []byte, whole bool) {
	var buffer bytes.Buffer
	if gob.NewEncoder(&buffer).Encode(&value) != nil {
		return nil, false
	}
	back, err := fromGob(buffer.Bytes())
	return buffer.Bytes(), err == nil && reflect.DeepEqual(back, value)
}

func fromGob(data []byte) (value any, err error) {
	err = gob.NewDecoder(bytes.NewReader(data)).Decode(&value)
	return value, err
}
