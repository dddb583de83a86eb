package core

import (
	"errors"
	"fmt"
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency/internal/policy"
	"github.com/idempotency/idempotency/internal/wire"
	pb "github.com/idempotency/idempotency/proto/idempotency/v1"
)

// ErrAlreadyDone is a handler's word that its work was done before. It has no
// status, because gRPC would find that even among other, failed, errors.
var ErrAlreadyDone = errors.New("idempotency: already done")

// markedError is a handler's word on whether its error is kept.
type markedError struct {
	error
	keep bool
}

func (e *markedError) Unwrap() error              { return e.error }
func (e *markedError) GRPCStatus() *status.Status { return wire.StatusOf(e.error) }

// Mark wraps a handler's error without changing its status.
func Mark(err error, keep bool) error {
	if err == nil {
		return nil
	}
	return &markedError{err, keep}
}

// judge returns the status to keep, or nil to release, and the caller's error.
func (c *Call) judge(err error) (*status.Status, error) {
	st := wire.StatusOf(err)
	if st.Code() == codes.OK {
		st = status.New(codes.Unknown, err.Error())
		return st, st.Err()
	}
	downstream, keep := wire.ReasonOf(st), !c.releases(err)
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

// releases reports whether err, and every error joined with it, says that
// nothing happened. Of nested marks the outermost counts.
func (c *Call) releases(err error) bool {
	always := c.Policy.OnError == pb.OnError_ON_ERROR_RELEASE
	byCode := c.Policy.OnError == pb.OnError_ON_ERROR_BY_CODE && !c.sentRandomKey.Load()
	return everyBranch(err, always, func(link error) (holds, decided bool) {
		if mark, marked := errors.AsType[*markedError](link); marked {
			return !mark.keep, error(mark) == link //nolint:errorlint // a mark further in has its turn
		}
		coded, decided := link.(interface{ GRPCStatus() *status.Status })
		return always || decided && byCode && turnsDown(coded.GRPCStatus()), decided
	})
}

// alreadyDone is errors.Is, except that one finished item of a joined error
// does not speak for the rest.
func alreadyDone(err error) bool {
	return everyBranch(err, false, func(link error) (holds, decided bool) {
		done := link == ErrAlreadyDone //nolint:errorlint // one link of the chain
		return done, done
	})
}

// everyBranch reports whether test holds where it first decides, on every path
// through err's chain. A path on which it never does counts as otherwise.
func everyBranch(err error, otherwise bool, test func(error) (holds, decided bool)) bool {
	for ; err != nil; err = errors.Unwrap(err) {
		if holds, decided := test(err); decided {
			return holds
		}
		if joined, ok := err.(interface{ Unwrap() []error }); ok && len(joined.Unwrap()) > 0 {
			return !slices.ContainsFunc(joined.Unwrap(), func(part error) bool { return !everyBranch(part, otherwise, test) })
		}
	}
	return otherwise
}

// Kept reports whether a handler has marked err, or a part of it, with Keep.
func Kept(err error) bool {
	return !everyBranch(err, true, func(link error) (holds, decided bool) {
		mark, decided := link.(*markedError) //nolint:errorlint // one link of the chain
		return decided && !mark.keep, decided
	})
}

// turnsDown reports whether a status of the handler's own says that the request had no effect.
func turnsDown(st *status.Status) bool {
	switch st.Code() {
	case codes.InvalidArgument, codes.NotFound, codes.AlreadyExists, codes.PermissionDenied, codes.Unauthenticated,
		codes.FailedPrecondition, codes.OutOfRange, codes.ResourceExhausted, codes.Aborted, codes.Unimplemented:
		return wire.ReasonOf(st) == ""
	default:
		return false
	}
}

// Passed returns the caller's error from the handler of a call that the guard
// had no part in. A proxy's downstream refusal goes through as it is.
func Passed(err error) error {
	if alreadyDone(err) {
		return wire.ErrDuplicate
	}
	return err
}

// Unguarded returns the caller's error from a guarded method's handler that
// ran with no record. A downstream refusal must not pose as this guard's.
func Unguarded(p *policy.Policy, err error) error {
	if err == nil {
		return nil
	}
	if alreadyDone(err) {
		return p.Duplicate
	}
	if st := wire.StatusOf(err); wire.ReasonOf(st) != "" {
		return wire.Disown(st)
	}
	return err
}
