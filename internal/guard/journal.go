package guard

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/idempotency/idempotency/internal/lease"
	"github.com/idempotency/idempotency/internal/record"
	"github.com/idempotency/idempotency/internal/wire"
)

// The journal is written whole before each step, so these limits bound that write.
const (
	maxSteps        = 100
	maxStepName     = 128
	maxStepValue    = 64 << 10
	maxJournalBytes = 256 << 10
)

var errLateStep = status.Error(codes.Internal, "idempotency: a step began after its handler had returned")

// journal follows one run of a resumable handler through the call's recorded
// steps, and adds to them. Its invariants:
//
//   - A step's function runs only after the store has that step as in doubt.
//   - Only the last step can be in doubt or be tried again. So every run sees the
//     same outcomes before it, and takes the same branches.
type journal struct {
	call *Call
	// These are read without mu, which is held during the journal's writes.
	begun, inOnce atomic.Bool

	mu              sync.Mutex // guards the rest; it is not held while a step's function runs
	*record.Journal            // part of call.details
	passed          int        // how many of the steps this run has reached
	running         bool       // a step's function is running
	lastErr         error      // what the step that was reached last returned
	blocked         bool       // a step was not run because the last is in doubt
	// halt is why this run can go no further. Every later step returns it, and so
	// does the call, even if the handler drops it.
	halt error
}

// resume says whether this call may go on with an unfinished one, and returns
// the details of its claim if so.
func (c *Call) resume(r *record.Record) ([]byte, error) {
	details, err := r.ReadDetails()
	switch last := details.GetJournal().LastStep(); {
	case err != nil:
		return nil, lease.ErrUnreadable
	case !bytes.Equal(details.GetJournal().GetCaller(), c.Target.Identity.Caller(c.Target.Scope)):
		// Its steps went out with the first caller's credentials, so other services
		// would not recognise their keys from this one.
		return nil, wire.Refusal(wire.KeyReused, "this idempotency key belongs to another caller's unfinished call")
	case last.OnceInDoubt():
		// The claim is left as it is, so that an owner who is only slow can finish.
		return nil, wire.Refusal(wire.OutcomeUnknown, fmt.Sprintf("the step %q may have taken effect, and cannot be run again", last.GetName()))
	}
	details.Server, details.TraceId, details.Code = serverName(), c.guard.TraceID(c.caller), 0
	return details.Encode(), nil
}

// openJournal takes the journal from the claim, which may have resumed another.
func openJournal(c *Call) *journal {
	c.Target.Identity.KeepCipher()
	j := &journal{call: c, Journal: c.claimDetails().GetJournal()}
	j.begun.Store(j.LastStep() != nil)
	return j
}

// begin decides what a step does. It returns the step to run, which the store
// now has as in doubt; or a recorded step, whose outcome is fixed; or an error.
func (j *journal) begin(ctx context.Context, name string, once bool) (run *stepRun, recorded *record.Step, err error) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.running {
		return nil, nil, j.misuse(fmt.Sprintf("the step %q began while another was running; steps go one after another, so put parallel work inside one", name))
	}
	if j.halt != nil {
		return nil, nil, j.halt
	}
	if j.passed > 0 {
		previous := j.Steps[j.passed-1]
		inDoubt := previous.GetState() == record.Step_STATE_IN_DOUBT
		if string(previous.GetName()) == name && previous.GetState() != record.Step_STATE_SUCCEEDED && (!inDoubt || !previous.GetOnce()) {
			j.passed--
		} else if inDoubt {
			j.blocked = true
			return nil, nil, j.lastErr
		}
	}

	step := &record.Step{Name: []byte(name), Once: once, State: record.Step_STATE_FAILED}
	if j.passed < len(j.Steps) {
		step = j.Steps[j.passed]
		if string(step.GetName()) != name || step.GetOnce() != once {
			return nil, nil, j.cannotResume(fmt.Sprintf("the handler reached the step %q, but an earlier run had another there, %q", name, step.GetName()))
		}
		if step != j.LastStep() || step.GetState() != record.Step_STATE_IN_DOUBT && step.GetState() != record.Step_STATE_FAILED {
			j.passed++
			return nil, step, nil
		}
	} else if slices.ContainsFunc(j.Steps, func(earlier *record.Step) bool { return string(earlier.GetName()) == name }) {
		// After a failure, a loop's next item could not be told from another try of the last.
		return nil, nil, j.misuse(fmt.Sprintf("two steps are named %q; give each its own name, such as one with its item in it", name))
	} else if len(j.Steps) >= maxSteps || proto.Size(j.Journal) > maxJournalBytes {
		return nil, nil, j.misuse(fmt.Sprintf("the step %q is past a call's limit of %d steps and %d KiB of their values; do more in each step, or return less", name, maxSteps, maxJournalBytes>>10))
	}
	run = &stepRun{call: j.call, identity: j.call.Target.Identity.JournalStep(j.GetSeed(), name), once: once, wasInDoubt: step.GetState() == record.Step_STATE_IN_DOUBT}
	if j.halt = j.start(ctx, step); j.halt != nil {
		return nil, nil, j.halt
	}
	j.passed, j.running, j.blocked = len(j.Steps), true, false
	return run, nil, nil
}

// start stores step as the last, and in doubt. The same write holds the outcome
// of the step before. If it fails, the journal is as it was.
func (j *journal) start(ctx context.Context, step *record.Step) error {
	before := j.Steps
	// A retry would first try a failed step again, and might outlast its caller each time.
	retryReaches := j.passed == 0 || before[j.passed-1].GetState() == record.Step_STATE_SUCCEEDED
	if (len(before) == 0 || step.GetOnce() && retryReaches) && j.call.caller.Err() != nil {
		// A caller who has left begins no call, and no Once, which the end of the
		// grace could cut short and leave in doubt. The retry runs it.
		return j.call.caller.Err()
	}
	var err error
	if ctx.Err() == nil {
		j.Steps = append(before[:j.passed:j.passed], &record.Step{Name: step.GetName(), Once: step.GetOnce(), ForeignKey: step.GetForeignKey()})
		j.begun.Store(true)
		// A Once that began with a context that has ended would be in doubt for nothing.
		if err = j.save(); err == nil && ctx.Err() == nil {
			j.inOnce.Store(step.GetOnce())
			return nil
		}
		j.Steps = before
	}
	if err != nil {
		j.call.log(slog.LevelError, "a step could not be recorded, so it did not run", err)
	} else if !errors.Is(context.Cause(ctx), lease.ErrLost) {
		return ctx.Err()
	}
	return status.Errorf(codes.Unavailable, "the step %q could not begin; retry with the same key", step.GetName())
}

func (j *journal) save() error {
	if j.call.lease == nil {
		return nil
	}
	return j.call.lease.Update(j.call.details.Encode())
}

// end notes the outcome of the step that begin returned. It reaches the store
// with the next write, which is soon enough for a step that can be run again.
func (j *journal) end(outcome *record.Step, err error) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.running {
		step := j.LastStep()
		j.inOnce.Store(false)
		step.State, step.Code, step.Sealed = outcome.GetState(), outcome.GetCode(), outcome.GetSealed()
		step.ForeignKey = (step.GetForeignKey() || outcome.GetForeignKey()) && step.GetState() != record.Step_STATE_FAILED
		if j.running, j.lastErr = false, err; step.GetOnce() {
			_ = j.save() // or else the next write has it
		}
	}
}

// close ends the run. It turns what the handler's error would mean in a plain
// call into what it means here, and returns the error that the caller gets.
func (j *journal) close(plain disposition, err error) (disposition, error) {
	j.mu.Lock()
	defer j.mu.Unlock()
	done, short := plain == succeeded || plain == alreadyDone, j.passed < len(j.Steps)
	switch {
	case j.halt != nil:
	case done && j.running:
		_ = j.misuse("the handler returned while a step was running; wait for each step")
	case done && short:
		j.halt = j.cannotResume(fmt.Sprintf("the handler succeeded without reaching the step %q, which an earlier run began", j.Steps[j.passed].GetName()))
	case done && j.blocked:
		j.halt = j.lastErr
	}
	halt := j.halt
	// A step that a goroutine begins or ends from now on must not touch the record.
	j.running, j.halt = false, errLateStep
	switch {
	case halt == nil && done:
		return plain, err
	case halt == nil && hasKeep(err):
		return kept, err
	case halt != nil:
		err = halt
	case !short && j.undoable() && everyPart(err, func(part error) bool { return markedAs(part, Undone) }):
		return released, err
	}
	if len(j.Steps) == 0 {
		return released, err
	}
	return unfinished, err
}

// undoable reports whether a fresh run, with new step keys, would be right.
func (j *journal) undoable() bool {
	for _, step := range j.Steps {
		// Under a foreign key, the other service would replay the effect that was undone.
		if step.GetState() == record.Step_STATE_IN_DOUBT || step.GetForeignKey() {
			return false
		}
	}
	return true
}

// rejects reports whether err turns down a call that has nothing to undo, and asks for
// no other try. Called unfinished, it would keep a calling step in doubt for good.
// Its steps keep their keys even so, or a late request and a retry could both take effect.
func (j *journal) rejects(err error) bool {
	st := j.call.guard.statusOf(err)
	return TurnsDown(st) && st.Code() != codes.Aborted && st.Code() != codes.ResourceExhausted && everyPart(err, byCode(j.call.guard.MapError).releases) &&
		!slices.ContainsFunc(j.Steps, func(step *record.Step) bool { return step.GetState() != record.Step_STATE_FAILED })
}

// stop halts the run for a reason found outside the journal.
func (j *journal) stop(how func(*journal, string) error, why string) error {
	j.mu.Lock()
	defer j.mu.Unlock()
	return how(j, why)
}

func (j *journal) misuse(why string) error {
	j.halt = cmp.Or(j.halt, j.call.misuse(why))
	return j.halt
}

func (c *Call) misuse(why string) error {
	err := status.Error(codes.Internal, "idempotency: "+why)
	c.log(slog.LevelError, "a handler misuses steps", err)
	return err
}

func (j *journal) cannotResume(why string) error {
	refusal := wire.Refusal(wire.OutcomeUnknown, why)
	j.call.log(slog.LevelError, "a handler does not resume as it ran before", refusal)
	j.halt = Own(refusal)
	return j.halt
}
