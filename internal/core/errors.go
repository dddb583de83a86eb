package core

import (
	"errors"
	"fmt"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency/internal/policy"
	"github.com/idempotency/idempotency/internal/wire"
	pb "github.com/idempotency/idempotency/proto/idempotency/v1"
)

// ErrAlreadyDone is a handler's word that its work was done before. It carries
// its status for calls that pass no guard.
var ErrAlreadyDone error = &statusError{
	error:  errors.New("idempotency: already done"),
	status: status.Convert(wire.Refusal(wire.Duplicate, wire.DuplicateMessage)),
}

// statusError is an error with the status that gRPC should send for it.
type statusError struct {
	error
	status *status.Status
}

func (e *statusError) Unwrap() error              { return e.error }
func (e *statusError) GRPCStatus() *status.Status { return e.status }

// Coded gives err a status code and keeps it in the chain.
func Coded(code codes.Code, err error) error {
	return &statusError{err, status.New(code, err.Error())}
}

// markedError is a handler's word on whether its error is kept.
type markedError struct {
	statusError
	keep bool
}

// Mark wraps a handler's error without changing its status.
func Mark(err error, keep bool) error {
	if err == nil {
		return nil
	}
	return &markedError{statusError{err, wire.StatusOf(err)}, keep}
}

// judge returns the status to keep, or nil to release, and the caller's error.
func (c *Call) judge(err error) (*status.Status, error) {
	st := wire.StatusOf(err)
	if st.Code() == codes.OK {
		st = status.New(codes.Unknown, err.Error())
		return st, st.Err()
	}
	downstream := wire.ReasonOf(st)
	keep := c.Policy.OnError == pb.OnError_ON_ERROR_KEEP
	if mark, marked := marks(err); marked {
		keep = mark
	} else if c.Policy.OnError == pb.OnError_ON_ERROR_BY_CODE {
		keep = downstream != "" || c.sentRandomKey.Load() || !turnsDown(st.Code())
	}
	switch {
	case downstream != "" && keep:
		err = wire.Refusal(wire.OutcomeUnknown, fmt.Sprintf("the handler stopped on a downstream call's %.40s, and may have taken effect", downstream))
		return status.Convert(err), err
	case downstream != "":
		return nil, wire.Disown(st)
	case keep:
		return st, err
	}
	return nil, err
}

// marks finds a handler's word on err. Of nested marks the outermost counts.
// Joined errors are released only if every one is marked so.
func marks(err error) (keep, marked bool) {
	for ; err != nil; err = errors.Unwrap(err) {
		switch err := err.(type) { //nolint:errorlint // this walks the chain itself
		case *markedError:
			return err.keep, true
		case interface{ Unwrap() []error }:
			all := true
			for _, part := range err.Unwrap() {
				partKeep, partMarked := marks(part)
				keep, marked, all = keep || partKeep, marked || partMarked, all && partMarked
			}
			return keep || marked && !all, marked
		}
	}
	return false, false
}

// turnsDown reports whether a code says that the request had no effect.
func turnsDown(code codes.Code) bool {
	switch code {
	case codes.InvalidArgument, codes.NotFound, codes.AlreadyExists, codes.PermissionDenied, codes.Unauthenticated,
		codes.FailedPrecondition, codes.OutOfRange, codes.ResourceExhausted, codes.Aborted, codes.Unimplemented:
		return true
	default:
		return false
	}
}

// Unguarded returns the caller's error from a guarded method's handler that
// ran with no record. A downstream refusal must not pose as this guard's.
func Unguarded(p *policy.Policy, err error) error {
	if err == nil {
		return nil
	}
	if errors.Is(err, ErrAlreadyDone) {
		return p.Duplicate
	}
	if st := wire.StatusOf(err); wire.ReasonOf(st) != "" {
		return wire.Disown(st)
	}
	return err
}
