package httpmemo

import (
	"encoding/binary"
	"encoding/json"
	"hash/crc32"
)

// A frame of an AWS event stream is a prelude, headers, a payload and a checksum.
// The prelude is the frame's length, the headers' length, and a checksum of those.
const (
	preludeSize  = 12
	checksumSize = 4
	// stringHeader is the type of every header that Bedrock sends.
	stringHeader = 7
)

// frameSize returns the length of the frame that starts with prelude, if one does.
func frameSize(prelude []byte) (size int64, ok bool) {
	if len(prelude) < preludeSize || !hasChecksum(prelude[:preludeSize]) {
		return 0, false
	}
	size, headers := int64(binary.BigEndian.Uint32(prelude)), int64(binary.BigEndian.Uint32(prelude[4:]))
	return size, size >= preludeSize+headers+checksumSize
}

func hasChecksum(data []byte) bool {
	end := len(data) - checksumSize
	return crc32.ChecksumIEEE(data[:end]) == binary.BigEndian.Uint32(data[end:])
}

// framePart reads a frame that has the length which frameSize gave.
func framePart(frame []byte) Part {
	payloadStart := preludeSize + binary.BigEndian.Uint32(frame[4:])
	headers := frameHeaders(frame[preludeSize:payloadStart])
	part := Part{Event: headers[":event-type"], Data: frame[payloadStart : len(frame)-checksumSize]}
	if kind := headers[":message-type"]; kind == "exception" || kind == "error" {
		part.Event = "error"
	}
	// A chunk wraps an event in the model's own format.
	var chunk struct {
		Bytes []byte `json:"bytes"`
	}
	if part.Event == "chunk" && json.Unmarshal(part.Data, &chunk) == nil {
		part.Data = chunk.Bytes
	}
	return part
}

// frameHeaders reads headers up to the first that is no string.
func frameHeaders(data []byte) map[string]string {
	headers := map[string]string{}
	for len(data) > 0 {
		nameEnd := 1 + int(data[0])
		valueStart := nameEnd + 3
		if len(data) < valueStart || data[nameEnd] != stringHeader {
			break
		}
		valueEnd := valueStart + int(binary.BigEndian.Uint16(data[nameEnd+1:]))
		if len(data) < valueEnd {
			break
		}
		headers[string(data[1:nameEnd])] = string(data[valueStart:valueEnd])
		data = data[valueEnd:]
	}
	return headers
}
