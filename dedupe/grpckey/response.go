package grpckey

import (
	"context"
	"strings"
	"sync"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	statuspb "google.golang.org/genproto/googleapis/rpc/status"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/protoadapt"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/request"
)

// recorder holds back a handler's response and metadata until the commit.
type recorder struct {
	method string
	limit  int

	mu              sync.Mutex
	header, trailer metadata.MD
	response        any
	err             error
}

func (r *recorder) Method() string                  { return r.method }
func (r *recorder) SendHeader(md metadata.MD) error { return r.SetHeader(md) }
func (r *recorder) SetHeader(md metadata.MD) error  { return r.add(&r.header, md) }
func (r *recorder) SetTrailer(md metadata.MD) error { return r.add(&r.trailer, md) }

func (r *recorder) add(to *metadata.MD, md metadata.MD) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	*to = metadata.Join(*to, md)
	return nil
}

// finish takes what the handler returned, and gives it in the stored form.
func (r *recorder) finish(response any, err error) ([]byte, request.Verdict) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.response, r.err = response, err
	if err != nil && !final(err) {
		return nil, request.Retryable
	}
	stored, err := r.encode()
	if err != nil {
		r.response, r.err = nil, err
		return nil, request.Retryable
	}
	if len(stored) > r.limit {
		// Stored, since a retry would do the work again only to end the same way.
		r.header, r.trailer, r.response, r.err = nil, nil, nil, statusOf(request.ResponseTooLarge(r.limit)).Err()
		stored, _ = r.encode() // Our own status encodes.
	}
	if r.err != nil {
		return stored, request.Refused
	}
	return stored, request.Succeeded
}

// final reports whether a handler's error is the answer to its request, and not
// a failure to reach one.
func final(err error) bool {
	if class, _ := semel.Classify(err); class != semel.Unclassified && class != semel.ClassPermanent {
		return false
	}
	switch status.Code(err) {
	case codes.InvalidArgument, codes.NotFound, codes.AlreadyExists, codes.FailedPrecondition, codes.OutOfRange:
		return true
	}
	return false
}

func (r *recorder) encode() ([]byte, error) {
	stored := request.Stored{Header: r.header.Copy(), Trailer: r.trailer}
	delete(stored.Header, "set-cookie")
	message, ok := asMessage(r.response)
	if r.err != nil {
		st := status.Convert(r.err).Proto()
		st.Message = strings.ToValidUTF8(st.GetMessage(), "\uFFFD")
		message, stored.Status = st, int(st.GetCode())
	} else if !ok {
		return nil, status.Errorf(codes.Internal, "grpckey: the response is a %T, and not a protobuf message", r.response)
	}
	var err error
	if stored.Body, err = proto.Marshal(message); err != nil {
		return nil, status.Errorf(codes.Internal, "grpckey: the response cannot be encoded: %v", err)
	}
	stored.Type = string(proto.MessageName(message))
	return stored.Encode(request.FormatGRPC), nil
}

func (r *recorder) send(ctx context.Context) (any, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	setMetadata(ctx, r.header, r.trailer)
	return r.response, r.err
}

func setMetadata(ctx context.Context, header, trailer metadata.MD) {
	// These fail only if the caller has gone, and it can ask again.
	_ = grpc.SetHeader(ctx, header)
	_ = grpc.SetTrailer(ctx, trailer)
}

func sendStored(ctx context.Context, data []byte) (any, error) {
	stored := request.Decode(request.FormatGRPC, data)
	if stored == nil {
		return nil, statusOf(request.Unreadable()).Err()
	}
	// With no type to fill, an empty message keeps all fields as unknown ones,
	// and sends them as they came.
	var message proto.Message = new(emptypb.Empty)
	if t, err := protoregistry.GlobalTypes.FindMessageByName(protoreflect.FullName(stored.Type)); err == nil {
		message = t.New().Interface()
	}
	if err := proto.Unmarshal(stored.Body, message); err != nil {
		return nil, statusOf(request.Unreadable()).Err()
	}
	stored.Header[HeaderReplayed] = []string{"true"}
	setMetadata(ctx, stored.Header, stored.Trailer)
	if st, ok := message.(*statuspb.Status); ok && stored.Status != int(codes.OK) {
		return nil, status.ErrorProto(st)
	}
	return message, nil
}

// asMessage accepts what gRPC's own codec does.
func asMessage(v any) (proto.Message, bool) {
	switch v := v.(type) {
	case proto.Message:
		return v, true
	case protoadapt.MessageV1:
		return protoadapt.MessageV2Of(v), true
	}
	return nil, false
}

// statusOf is a problem in gRPC's terms. Its code is the ErrorInfo's reason.
func statusOf(p *request.Problem) *status.Status {
	code := codes.Internal
	switch p.Code {
	case request.CodeKeyMissing, request.CodeKeyInvalid:
		code = codes.InvalidArgument
	case request.CodeNoScope:
		code = codes.PermissionDenied
	case request.CodeRunning:
		code = codes.Aborted
	case request.CodeConflict, request.CodeGivenUp, request.CodeErased:
		code = codes.FailedPrecondition
	case request.CodeHeld:
		code = codes.Unknown
	case request.CodeUnavailable, request.CodeOverloaded:
		code = codes.Unavailable
	}
	details := []protoadapt.MessageV1{&errdetails.ErrorInfo{Domain: "semel", Reason: strings.ToUpper(string(p.Code))}}
	if p.RetryAfter > 0 {
		details = append(details, &errdetails.RetryInfo{RetryDelay: durationpb.New(p.RetryAfter)})
	}
	st, _ := status.New(code, p.Detail).WithDetails(details...) // It fails only for OK.
	return st
}
