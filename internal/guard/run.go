package guard

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/idempotency/idempotency/internal/event"
	"github.com/idempotency/idempotency/internal/record"
	"github.com/idempotency/idempotency/internal/record/answer"
	"github.com/idempotency/idempotency/internal/wire"
	pb "github.com/idempotency/idempotency/proto/idempotency/v1"
)

var errPanicked = status.Error(codes.Internal, "the handler panicked, and may have taken effect")

// run runs the handler and settles the key, however the handler ends.
func (c *Call) run(handler Handler) {
	if c.storeErr != nil {
		c.log(slog.LevelError, "the store failed, so a call runs unguarded", c.storeErr)
	}
	settled := false
	settle := func(response proto.Message, err error) {
		c.returned.Store(true)
		c.result, settled = c.settle(response, err), true
		if c.storeErr != nil {
			c.result.Outcome = event.StoreSkipped
		}
	}
	// The handler may panic or exit its goroutine, and so may a method of its error.
	defer func() {
		if !settled && (c.Policy.Transactional || c.journal != nil) {
			settle(nil, Mark(errPanicked, Release)) // its transaction or its journal tells what happened
		} else if !settled {
			settle(nil, Mark(errPanicked, Keep))
		}
	}()
	settle(handler(c.handlerContext()))
}

// settle records what the handler returned, and says what its caller gets.
func (c *Call) settle(response proto.Message, err error) Result {
	tx := cmp.Or(c.commit.Load(), noCommit)
	if c.lease == nil {
		return c.withoutRecord(cmp.Or(err, tx.err))
	}
	if tx.committed {
		c.lease.Committed()
		if err == nil {
			return Result{Outcome: event.Succeeded}
		}
		// The handler's error would tell the caller that nothing happened.
		c.log(slog.LevelError, "a handler failed after committing, so its caller is told that the call succeeded", nil)
		if tx.response == nil {
			return Result{Outcome: event.Succeeded, Err: c.Policy.Duplicate}
		}
		return Result{Outcome: event.Succeeded, Response: tx.response}
	}
	// Success must not be claimed for a transaction that was rolled back.
	err = cmp.Or(err, tx.err)
	if skipped := c.skippedStep.Load(); skipped != nil {
		err = cmp.Or(err, *skipped) // nor for a handler that dropped the error of a step
	}
	disposition := c.errorRules().classify(err)
	if c.journal != nil {
		disposition, err = c.journal.close(disposition, err)
	}
	switch disposition {
	case succeeded:
		if c.Policy.Transactional {
			c.log(slog.LevelError, "a transactional handler succeeded without committing its record", nil)
		}
		c.finish(c.success(response))
		return Result{Outcome: event.Succeeded}
	case alreadyDone:
		c.finish(c.success(nil))
		return Result{Outcome: event.AlreadyDone, Err: c.Policy.Duplicate}
	}
	return c.settleFailure(disposition, err)
}

func (c *Call) settleFailure(disposition disposition, err error) Result {
	switch disposition {
	case released:
		if c.lease.Release() {
			return Result{Outcome: event.Released, Err: c.guard.passOn(err, wire.Domain, wire.EffectDomain)}
		}
		// This run did nothing, but another may have had the key since. A retry finds out.
		return Result{Outcome: event.Released, Err: &statusError{unmarked(err), c.guard.unfinishedStatus(err)}}
	case unfinished:
		st := c.guard.unfinishedStatus(err)
		if c.lease.Suspend(c.detailsAfter(st)) && c.journal.rejects(err) {
			return Result{Outcome: event.Unfinished, Err: c.guard.passOn(err)}
		}
		// A call that cannot resume counts under its reason, since it needs a person and not a retry.
		return Result{Outcome: cmp.Or(strings.ToLower(wire.ReasonOf(st)), event.Unfinished), Err: &statusError{err, st}}
	}
	st := c.guard.statusOf(err)
	if downstream := wire.ReasonOf(st); downstream != "" {
		st = status.Convert(wire.Refusal(wire.OutcomeUnknown, fmt.Sprintf("the handler stopped on a downstream call's %.40s, and may have taken effect", downstream)))
	}
	c.log(slog.LevelWarn, "a failure is kept, so every retry gets it; to let retries finish, put the handler's effects in steps and set the rule resumable", errors.New(st.Code().String()))
	c.finish(c.failure(st))
	return Result{Outcome: event.Kept, Err: &statusError{err, wire.WithEffect(st, wire.Kept)}, Kept: true}
}

func (c *Call) errorRules() errorRules {
	return errorRules{onError: c.Policy.OnError, sentWrite: c.writesSent.Load() > 0, mapError: c.guard.MapError}
}

func (c *Call) withoutRecord(err error) Result {
	result := Result{Outcome: event.Unguarded, Err: c.guard.passOn(err, wire.Domain), Kept: hasKeep(err)}
	if !c.locksOnly && !c.bypassed {
		result.Outcome = event.Keyless
	} else if len(c.locks) > 0 {
		result.Outcome = event.Locked
	}
	if isAlreadyDone(err) {
		result.Err = c.Policy.Duplicate
	}
	return result
}

func (c *Call) finish(outcome []byte) {
	// An outcome that a crash loses reads as abandoned, which is safe only if
	// abandoned calls are refused.
	if c.guard.EarlyAnswer && !c.Policy.TakeOver && c.journal == nil {
		c.lease.FinishLater(outcome)
	} else {
		c.lease.Finish(outcome)
	}
}

// success returns the record of a response. Where that is not to be stored, the
// record is a marker: a state and a fingerprint, with nothing sealed.
func (c *Call) success(response proto.Message) []byte {
	if p := c.Policy; response != nil && p.Replay != pb.Replay_REPLAY_NEVER {
		var rest *answer.Stored // which most responses do without
		header, trailer := c.recorded()
		if name := p.NoteResponse(response); name != "" || len(header)+len(trailer) > 0 {
			rest = &answer.Stored{ResponseType: name, Header: header, Trailer: trailer}
		}
		buffer := record.Scratch()
		defer buffer.Free()
		if plain, fits := answer.AppendResponse(buffer.Bytes[:0], response, rest, p.MaxResponseBytes); fits {
			buffer.Bytes = plain
			return record.Seal(&c.Target.Identity, record.Succeeded, c.Target.Fingerprint, plain)
		}
	}
	return record.Marker(c.Target.Fingerprint)
}

// failure returns the record of a kept error.
func (c *Call) failure(st *status.Status) []byte {
	stored := new(answer.Stored)
	if c.Policy.Replay != pb.Replay_REPLAY_NEVER {
		stored.Header, stored.Trailer = c.recorded()
	} else if c.Policy.Shared {
		stored.PrivateTo = c.Target.Identity.Caller(c.Target.Scope)
	}
	r := record.Record{State: record.Failed, Fingerprint: c.Target.Fingerprint, Details: c.detailsAfter(st)}
	return r.Seal(&c.Target.Identity, answer.EncodeFailure(st, stored))
}

func (c *Call) recorded() (header, trailer []*answer.Pair) {
	if c.headers == nil {
		return nil, nil
	}
	return c.headers.Recorded()
}
