package guard

import (
	"context"
	"errors"
	"log/slog"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency/internal/event"
	"github.com/idempotency/idempotency/internal/lease"
	"github.com/idempotency/idempotency/internal/policy"
	"github.com/idempotency/idempotency/internal/wire"
)

var (
	// ErrStoreDown is the refusal when the store does not answer.
	ErrStoreDown = wire.Refusal(wire.StoreUnavailable, "the idempotency store is unavailable; this attempt ran nothing")

	errBusy  = wire.Refusal(wire.ResourceBusy, "another call is using a resource that this one needs")
	errRules = status.Error(codes.Internal, "the method's idempotency rules cannot be applied")

	// refusals gives the caller's error for each reason to be denied a key.
	refusals = map[error]error{
		lease.ErrRunning:    wire.Refusal(wire.InProgress, "a call with this idempotency key is still running"),
		lease.ErrAbandoned:  wire.Refusal(wire.OutcomeUnknown, "an earlier call with this idempotency key did not report its outcome"),
		lease.ErrUnreadable: wire.Refusal(wire.OutcomeUnknown, "the record of an earlier call with this idempotency key cannot be read"),
		lease.ErrReused:     wire.Refusal(wire.KeyReused, "this idempotency key was used for a different request"),
		lease.ErrNoToken:    wire.Refusal(wire.TokenInvalid, "the token is unknown, has expired, or was issued for another caller or method"),
	}
)

// brokenRule is why none of a method's calls can be guarded.
type brokenRule struct{ error }

// refuse answers a call whose handler will not run. cause is an error from
// package lease, from Identify or from the caller's context.
func (c *Call) refuse(cause error) Result {
	switch _, storeDown := errors.AsType[*lease.StoreError](cause); {
	case storeDown:
		c.log(slog.LevelError, "the store failed, so a call is refused", cause)
		cause = ErrStoreDown
	case errors.Is(cause, policy.ErrKeyField), errors.As(cause, new(brokenRule)):
		c.log(slog.LevelError, "a rule cannot work, so the method's calls fail", cause)
		return Result{Outcome: event.Misconfigured, Err: errRules}
	case errors.Is(cause, context.Canceled), errors.Is(cause, context.DeadlineExceeded):
		return Result{Outcome: event.CallerLeft, Err: status.FromContextError(cause).Err()}
	case refusals[cause] != nil:
		cause = refusals[cause]
	}
	reason := wire.ReasonOf(status.Convert(cause))
	if reason == wire.OutcomeUnknown {
		c.log(slog.LevelWarn, "a record needs reconciliation", cause)
	}
	return Result{Outcome: strings.ToLower(reason), Err: cause}
}

func (c *Call) log(level slog.Level, message string, err error) {
	c.guard.Reporter.Log(c.caller, level, message, c.Policy.Method, c.Target.Name, err, c.labels...)
}
