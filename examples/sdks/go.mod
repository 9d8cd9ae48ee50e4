module github.com/semel/semel/examples/sdks

go 1.26.0

require (
	github.com/anthropics/anthropic-sdk-go/v2 v2.19.0
	github.com/openai/openai-go/v3 v3.105.0
	github.com/semel/semel v0.0.0
)

replace github.com/semel/semel => ../..
