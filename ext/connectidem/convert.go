package connectidem

import (
	"cmp"
	"errors"
	"maps"
	"net/http"

	"connectrpc.com/connect"
	spb "google.golang.org/genproto/googleapis/rpc/status"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/idempotency/idempotency/internal/wire"
)

func init() {
	wire.Foreign.Status = toStatus
	wire.Foreign.As = func(st *status.Status, cause error, target any) bool {
		failure, ok := target.(**connect.Error)
		if ok {
			*failure = newError(st, cause)
		}
		return ok
	}
}

func toStatus(err error) *status.Status {
	failure, _ := err.(*connect.Error) //nolint:errorlint // the caller unwraps
	if failure == nil {
		return nil
	}
	// Connect sends a zero code as an error, where a status would mean success.
	st := &spb.Status{Code: int32(cmp.Or(codes.Code(failure.Code()), codes.Unknown)), Message: failure.Message()}
	for _, detail := range failure.Details() {
		st.Details = append(st.Details, &anypb.Any{TypeUrl: "type.googleapis.com/" + detail.Type(), Value: detail.Bytes()})
	}
	return status.FromProto(st)
}

// toConnect converts an error whose outermost code is in a gRPC status, and leaves any other as it is.
func toConnect(err error) error {
	if coded, ok := errors.AsType[wire.Coded](err); ok && wire.ForeignStatus(err) == nil {
		return newError(coded.GRPCStatus(), err)
	}
	return err
}

// newError sends st, while interceptors can still inspect the cause.
func newError(st *status.Status, cause error) *connect.Error {
	failure := connect.NewError(connect.Code(st.Code()), messageError{st.Message(), cause})
	for _, packed := range st.Proto().GetDetails() {
		detail, _ := connect.NewErrorDetail(packed) // an Any is taken as it is
		failure.AddDetail(detail)
	}
	maps.Copy(failure.Meta(), ownMeta(cause))
	return failure
}

type messageError struct {
	message string
	cause   error
}

func (e messageError) Error() string { return e.message }
func (e messageError) Unwrap() error { return e.cause }

// ownMeta copies the metadata that Connect would send with err. That of another server's error stays behind.
func ownMeta(err error) http.Header {
	if failure, ok := errors.AsType[*connect.Error](err); ok && failure != nil && !connect.IsWireError(failure) {
		copied := *failure // Meta writes to its receiver
		return copied.Meta().Clone()
	}
	return nil
}

func misuse(why string) error {
	return connect.NewError(connect.CodeInternal, errors.New("connectidem: "+why))
}
