package guard

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/idempotency/idempotency/internal/policy"
	"github.com/idempotency/idempotency/internal/wire"
)

// statusError sends a status of the guard's making, while the interceptors
// around the guard can still log and inspect the error behind it.
type statusError struct {
	error
	status *status.Status
}

func (e *statusError) Unwrap() error              { return e.error }
func (e *statusError) GRPCStatus() *status.Status { return e.status }

// As lets a handler read a step's error as its own framework's type.
func (e *statusError) As(target any) bool { return wire.Foreign.As(e.status, e.error, target) }

var errOwn = errors.New("idempotency")

// Own marks a refusal that is this guard's, although it will reach the guard
// through a handler, as a downstream one would.
func Own(refusal error) error {
	return &statusError{fmt.Errorf("%w: %s", errOwn, refusal.Error()), status.Convert(refusal)}
}

// mapped applies a service's mapping, unless a step has done so already.
func mapped(err error, mapError func(error) error) error {
	if _, done := errors.AsType[*statusError](err); done || mapError == nil {
		return err
	}
	return cmp.Or(mapError(unmarked(err)), err)
}

// unmarked takes the marks off the outside of err. They have a status, which
// would stop a mapping or an outer interceptor from seeing a plain error as one.
func unmarked(err error) error {
	if marked, ok := err.(*markedError); ok { //nolint:errorlint // only the outside
		return unmarked(marked.error)
	}
	return err
}

// statusOf returns the status that err was given on purpose. The text of a Go
// error around it, or without one, is left out: an interceptor outside the guard
// may hide that from the first caller, and could not hide it in a replay.
func (g *Guard) statusOf(err error) *status.Status {
	err = mapped(err, g.MapError)
	for own := err; ; {
		if st := wire.ForeignStatus(own); st != nil {
			return st
		}
		coded, ok := errors.AsType[wire.Coded](own)
		if marked, isMark := coded.(*markedError); isMark {
			own = marked.error
		} else if ok && coded.GRPCStatus().Code() != codes.OK {
			return coded.GRPCStatus()
		} else {
			break
		}
	}
	return status.New(status.FromContextError(err).Code(), "the handler failed with a Go error, whose text is not sent")
}

// passOn returns the caller's error when nothing is stored. It leaves out the
// details of the given domains, by which a downstream guard would pose as this one.
func (g *Guard) passOn(err error, domains ...string) error {
	if err == nil {
		return nil
	}
	if st, changed := disown(g.statusOf(err), domains...); changed {
		return &statusError{err, st}
	}
	return unmarked(mapped(err, g.MapError))
}

// unfinishedStatus is the status of err for a caller who should retry with the same key.
func (g *Guard) unfinishedStatus(err error) *status.Status {
	st := g.statusOf(err)
	if errors.Is(err, errOwn) {
		return st
	}
	st, _ = disown(st, wire.Domain, wire.EffectDomain)
	return wire.WithEffect(st, wire.Unfinished)
}

// disown also says whose error it is, so that a caller who sent a key is not told that it is missing.
func disown(st *status.Status, domains ...string) (_ *status.Status, changed bool) {
	own := wire.Without(st, domains...).Proto()
	if changed = len(own.GetDetails()) < len(st.Proto().GetDetails()); changed {
		own.Message = "a downstream call failed: " + own.GetMessage()
	}
	return status.FromProto(own), changed
}

// Passed returns the caller's error from the handler of a call that the guard had
// no part in. A call with a key may be a proxy's, whose downstream guard speaks for it.
func (g *Guard) Passed(ctx context.Context, p *policy.Policy, request proto.Message, err error) error {
	switch {
	case err == nil:
		return nil
	case isAlreadyDone(err):
		return wire.ErrDuplicate
	case errors.Is(err, errOwn) || p.CarriesKey(ctx, request):
		return g.passOn(err)
	}
	return g.passOn(err, wire.Domain)
}
