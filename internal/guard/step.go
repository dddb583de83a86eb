package guard

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency/internal/policy"
	"github.com/idempotency/idempotency/internal/record"
	"github.com/idempotency/idempotency/internal/record/answer"
	"github.com/idempotency/idempotency/internal/wire"
)

// Step runs one step of the call in ctx, or returns what it returned before.
// Either way the result is read from its stored form, so the first run gets
// exactly what a resumed one will.
func Step[T any](ctx context.Context, name string, once bool, work func(context.Context, string) (T, error)) (zero T, _ error) {
	j, err := journalFor[T](ctx, name)
	if err != nil {
		return zero, err
	}
	run, step, err := j.begin(ctx, name, once)
	if err != nil {
		return zero, err
	}
	if run != nil {
		// These values stand if work panics and the handler recovers.
		step, err = &record.Step{Code: uint32(codes.Internal)}, errPanicked
		defer func() {
			step.ForeignKey = run.close().foreignKey
			j.end(step, err)
		}()
		run.within, run.key = From(ctx), wire.FormatKey(run.identity.Step(""))
		ctx, cancel := run.context(ctx)
		defer cancel(nil)
		value, workErr := work(ctx, run.key)
		if calls := run.close(); workErr == nil {
			step, value = run.call.succeed(value)
			err = nil
			if step.GetState() == record.Step_STATE_SUCCEEDED {
				return value, nil
			}
		} else if step, err = fail(run, calls, workErr); err != nil {
			return zero, err
		}
	}

	stored, openErr := j.call.openStep(step)
	var value T
	switch {
	case step.GetState() == record.Step_STATE_UNSTORABLE:
		return zero, j.stop((*journal).cannotResume, fmt.Sprintf("the step %q took effect, but its value cannot be stored: %s", name, stored.GetMessage()))
	case stored.Failed():
		err = &statusError{stored.Err(), status.Convert(stored.Err())}
		return zero, err
	case openErr == nil:
		value, openErr = answer.ReadValue[T](stored)
	}
	if openErr != nil {
		return zero, j.stop((*journal).cannotResume, fmt.Sprintf("the stored value of the step %q cannot be read as a %T", name, zero))
	}
	return value, nil
}

// journalFor checks a step before it begins. In a call with no record, each step
// gets a journal of its own that is stored nowhere.
func journalFor[T any](ctx context.Context, name string) (*journal, error) {
	c := From(ctx)
	if c == nil || c.lease == nil {
		unrecorded := &Call{guard: new(Guard), caller: context.Background()}
		unrecorded.guard.Reporter.Logger, unrecorded.Policy = slog.Default(), new(policy.Policy)
		if c != nil {
			unrecorded.guard, unrecorded.Policy = c.guard, c.Policy
		}
		unrecorded.journal = &journal{call: unrecorded, Journal: &record.Journal{Seed: []byte(rand.Text())}}
		c = unrecorded
	}
	if c.journal == nil {
		err := c.misuse(fmt.Sprintf("the step %.64q is in %s, which needs the rule resumable: true", name, c.Policy.Method))
		c.skippedStep.Store(&err)
		return nil, err
	}
	switch err := answer.CheckType[T](); {
	case strings.TrimSpace(name) == "" || len(name) > maxStepName:
		return nil, c.journal.stop((*journal).misuse, fmt.Sprintf("a step's name must have 1 to %d bytes, not %.64q", maxStepName, name))
	case stepIn(ctx) != nil:
		return nil, c.journal.stop((*journal).misuse, fmt.Sprintf("the step %q is inside another; call it from the handler", name))
	case err != nil:
		return nil, c.journal.stop((*journal).misuse, fmt.Sprintf("the value of the step %q cannot be stored: %v", name, err))
	}
	return c.journal, nil
}

// succeed returns the outcome of a step that has a value, and that value as a resumed run will get it.
func (c *Call) succeed[T any](value T) (*record.Step, T) {
	plain, value, err := answer.StoreValue(value, maxStepValue)
	if err != nil {
		plain = answer.EncodeFailure(status.New(codes.Internal, err.Error()), new(answer.Stored))
		return &record.Step{State: record.Step_STATE_UNSTORABLE, Sealed: c.sealStep(plain, true)}, value
	}
	return &record.Step{State: record.Step_STATE_SUCCEEDED, Sealed: c.sealStep(plain, false)}, value
}

// fail returns the outcome of a try that ended in an error. An outcome that is in
// doubt is never replayed, so it stores no error and comes with one.
func fail(run *stepRun, calls outgoingCalls, err error) (*record.Step, error) {
	if !hasKeep(err) && everyPart(err, isDuplicate) {
		return &record.Step{State: record.Step_STATE_SUCCEEDED}, nil
	}
	c, step := run.call, new(record.Step)
	st := c.guard.statusOf(err)
	step.Code = uint32(st.Code())
	noEffect := !calls.mayHaveWorked && everyPart(err, func(part error) bool { return calls.provesNoEffect(part, c.guard.MapError) })
	// A refusal speaks only of this try. FailedPrecondition is a decision on the
	// operation itself, which a service that had done it would not make.
	if noEffect && (!run.wasInDoubt || st.Code() == codes.FailedPrecondition) {
		step.State, step.Sealed = record.Step_STATE_FAILED, c.sealStep(answer.EncodeFailure(st, new(answer.Stored)), true)
		return step, nil
	}
	step.State = record.Step_STATE_IN_DOUBT
	// The text is kept for logs. The chain is not, so that handlers branch on codes.
	doubt := error(&statusError{errors.New(err.Error()), st})
	if hasKeep(err) {
		doubt = Mark(doubt, Keep)
	}
	return step, doubt
}

func isDuplicate(err error) bool {
	return isAlreadyDone(err) || wire.ReasonOf(wire.StatusOf(err)) == wire.Duplicate
}

// provesNoEffect reports whether a step's error shows that this try did nothing.
func (calls outgoingCalls) provesNoEffect(err error, mapError func(error) error) bool {
	network, isNetwork := errors.AsType[*net.OpError](err)
	switch st := wire.StatusOf(err); {
	case mayFollowWork(st) || markedAs(err, Keep):
		return false
	case markedAs(err, Release):
		return true
	case calls.unanswered > 0:
		return false
	case isNetwork && network.Op == "dial" && !calls.httpConnected, calls.unsent != nil && errors.Is(err, calls.unsent):
		return true
	}
	return byCode(mapError).releases(err)
}

func (c *Call) sealStep(plain []byte, failed bool) []byte {
	state := record.Succeeded
	if failed {
		state = record.Failed
	}
	return record.Seal(&c.Target.Identity, state, c.Target.Fingerprint, plain)
}

// openStep returns a step's value or error. A step that was already done has neither.
func (c *Call) openStep(step *record.Step) (*answer.Stored, error) {
	if len(step.GetSealed()) == 0 && step.GetState() == record.Step_STATE_SUCCEEDED {
		return nil, nil
	}
	r, err := record.Decode(step.GetSealed())
	if err != nil {
		return nil, err
	}
	return c.open(&r)
}
