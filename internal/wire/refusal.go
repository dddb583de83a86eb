package wire

import (
	"slices"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/protoadapt"
	"google.golang.org/protobuf/types/known/anypb"
	"google.golang.org/protobuf/types/known/durationpb"
)

// Domain marks a google.rpc.ErrorInfo as a guard's.
const Domain = "idempotency.v1"

// An ErrorInfo of EffectDomain follows a handler's own details when something
// may stand. It is of a standard type because a gateway fails on a detail that it
// does not know, and of its own domain because the error is still the handler's.
const (
	EffectDomain = "effect.idempotency.v1"
	Kept         = "KEPT"
	Unfinished   = "UNFINISHED"
)

// RetryDelay is the pause suggested to a caller who found its key or a resource busy.
const RetryDelay = 250 * time.Millisecond

// The reasons of a guard's answers.
const (
	Duplicate        = "DUPLICATE"
	InProgress       = "IN_PROGRESS"
	OutcomeUnknown   = "OUTCOME_UNKNOWN"
	KeyReused        = "KEY_REUSED"
	KeyMissing       = "KEY_MISSING"
	KeyInvalid       = "KEY_INVALID"
	CallerUnknown    = "CALLER_UNKNOWN"
	StoreUnavailable = "STORE_UNAVAILABLE"
	TokenInvalid     = "TOKEN_INVALID"
	ResourceBusy     = "RESOURCE_BUSY"
	RequestInvalid   = "REQUEST_INVALID"
)

// ErrDuplicate is the Duplicate answer of a method with no message of its own.
var ErrDuplicate = Refusal(Duplicate, "This request was already completed.")

var reasonCodes = map[string]codes.Code{
	Duplicate:        codes.AlreadyExists,
	InProgress:       codes.Aborted,
	OutcomeUnknown:   codes.Unknown,
	KeyReused:        codes.InvalidArgument,
	KeyMissing:       codes.InvalidArgument,
	KeyInvalid:       codes.InvalidArgument,
	CallerUnknown:    codes.Unauthenticated,
	StoreUnavailable: codes.Unavailable,
	TokenInvalid:     codes.FailedPrecondition,
	ResourceBusy:     codes.Aborted,
	RequestInvalid:   codes.InvalidArgument,
}

// Refusal returns the status error for a reason.
func Refusal(reason, message string) error {
	st := status.New(reasonCodes[reason], message)
	details := []protoadapt.MessageV1{&errdetails.ErrorInfo{Reason: reason, Domain: Domain}}
	if st.Code() == codes.Aborted {
		details = append(details, &errdetails.RetryInfo{RetryDelay: durationpb.New(RetryDelay)})
	}
	st, _ = st.WithDetails(details...) // which fails only on OK, and no reason has that code
	return st.Err()
}

// InvalidKey is the refusal of a key, on a server or a client.
func InvalidKey(cause error) error {
	return Refusal(KeyInvalid, Explain("the idempotency key is invalid", cause))
}

// Coded is an error that has a gRPC status.
type Coded interface {
	error
	GRPCStatus() *status.Status
}

// StatusOf is the status that a gRPC server sends for a handler's error.
func StatusOf(err error) *status.Status {
	if st := ForeignStatus(err); st != nil {
		return st
	}
	if st, ok := status.FromError(err); ok {
		return st
	}
	return status.FromContextError(err)
}

// ReasonOf returns the guard's reason in st, or "".
func ReasonOf(st *status.Status) string { return findInfo(st, Domain) }

// EffectOf returns Kept or Unfinished if st says that an effect may stand, or "".
func EffectOf(st *status.Status) string { return findInfo(st, EffectDomain) }

// WithEffect returns st with an effect as its last detail.
func WithEffect(st *status.Status, effect string) *status.Status {
	st, _ = Without(st, EffectDomain).WithDetails(&errdetails.ErrorInfo{Reason: effect, Domain: EffectDomain}) // st is never OK
	return st
}

func findInfo(st *status.Status, domain string) string {
	for _, detail := range st.Proto().GetDetails() {
		if reason := reasonIn(detail, domain); reason != "" {
			return reason
		}
	}
	return ""
}

// Without returns st less the ErrorInfo details of the given domains.
func Without(st *status.Status, domains ...string) *status.Status {
	p := st.Proto()
	for _, domain := range domains {
		p.Details = slices.DeleteFunc(p.Details, func(detail *anypb.Any) bool { return reasonIn(detail, domain) != "" })
	}
	return status.FromProto(p)
}

func reasonIn(detail *anypb.Any, domain string) string {
	var info errdetails.ErrorInfo
	if detail.MessageIs(&info) && detail.UnmarshalTo(&info) == nil && info.GetDomain() == domain {
		return info.GetReason()
	}
	return ""
}
