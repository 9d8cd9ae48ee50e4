package request

import "testing"

func TestOnlyARefusalByDefinitionProvesThatAServiceDidNothing(t *testing.T) {
	for want, statuses := range map[Outcome][]int{
		NotRun:  {401, 403, 407, 408, 421, 425, 429},
		Done:    {200, 201, 204, 303, 307, 400, 402, 404, 409, 422},
		Unknown: {0, 101, 424, 460, 499, 500, 502, 503, 504},
	} {
		for _, status := range statuses {
			if got := OutcomeOfStatus(status); got != want {
				t.Errorf("status %d has the outcome %d, want %d", status, got, want)
			}
		}
	}
}

func TestErrorThatAToolCanPassOnDoesNotProveThatItDidNotRun(t *testing.T) {
	failure := func(status int, code int64) ToolReply { return ToolReply{Status: status, Responded: true, Code: code} }
	probed := func(same bool) ToolReply {
		return ToolReply{Responded: true, Code: -32022, RefusesAll: func() bool { return same }}
	}
	for want, replies := range map[Outcome][]ToolReply{
		NotRun: {
			{Status: 400}, {Status: 404}, {Status: 413}, {Status: 307}, {Status: 401}, failure(429, -32000), failure(400, -32020),
			failure(200, -32042), probed(true), {Responded: true, NeedsInput: true}, {Responded: true, Problem: CodeNotSent},
		},
		Done: {
			{Responded: true}, failure(0, -32602), failure(400, -32602), failure(200, -32603), failure(400, -32021),
			{Responded: true, Problem: CodeConflict},
		},
		Unknown: {
			{}, {Status: 200}, {Status: 202}, {Status: 303}, {Status: 409}, {Status: 422}, {Status: 424}, {Status: 503},
			failure(424, -32603), failure(500, -32603), failure(404, -32601), failure(0, -32601), failure(0, -32600), failure(0, -32700),
			failure(200, -32020), failure(0, -32001), failure(400, -32001), failure(0, -32000), failure(0, 408), probed(false),
			{Responded: true, Problem: CodeHeld},
		},
	} {
		for _, reply := range replies {
			if got := reply.Outcome(); got != want {
				t.Errorf("%+v has the outcome %d, want %d", reply, got, want)
			}
		}
	}
}
