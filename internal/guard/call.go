package guard

import (
	"context"
	"log/slog"
	"sync/atomic"
	"time"

	"github.com/idempotency/idempotency/internal/lease"
	"github.com/idempotency/idempotency/internal/policy"
	"github.com/idempotency/idempotency/internal/record"
)

// Call is the state of one Do. A handler finds it in its context.
type Call struct {
	Policy  *policy.Policy
	Target  Target
	guard   *Guard
	caller  context.Context
	start   time.Time
	result  Result
	labels  []slog.Attr     // for the log
	details *record.Details // see claimDetails
	claim   lease.Request

	// These are as in the Request.
	headers                     Headers
	job, locksOnly, wantsReplay bool

	// These are set before the handler starts.
	ctx         context.Context // decides when the handler is cancelled
	cancel      context.CancelCauseFunc
	values      handlerContext
	holder      lease.Holder
	lease       *lease.Lease // on the key; nil for a call without one
	journal     *journal     // nil unless the call is resumable and has a key
	locks       []heldLock
	cancellable atomic.Bool // cancel is set
	bypassed    bool
	storeErr    error // why the call runs without its key or a lock

	// The handler may reach these from any goroutine.
	commit      atomic.Pointer[commit]
	returned    atomic.Bool
	leaseLost   atomic.Bool
	skippedStep atomic.Pointer[error] // of a step in a method that is not resumable
	writesSent  atomic.Int64          // outgoing calls that are not reads
	randomID    atomic.Pointer[record.Identity]
	cancelStep  atomic.Pointer[context.CancelCauseFunc] // of the latest step
}

type heldLock struct {
	policy.Resource
	*lease.Lease
}

// Kept is for an adapter whose Do has panicked, and so has no Result.
func (c *Call) Kept() bool { return c.result.Kept }

// LeaseLost cancels the handler, and its step even if that has a detached context.
func (c *Call) LeaseLost() {
	if c.leaseLost.Store(true); c.cancellable.Load() {
		c.cancel(lease.ErrLost)
	}
	if cancelStep := c.cancelStep.Load(); cancelStep != nil {
		(*cancelStep)(lease.ErrLost)
	}
}

// Guarded reports whether the store has a claim on the call's key.
func (c *Call) Guarded() bool { return c.lease != nil && c.lease.StoreError() == nil }

// Takeover reports whether an earlier run may have taken effect.
func (c *Call) Takeover() bool { return c.lease != nil && c.lease.Takeover() }

// Fence returns the fencing number of a lock, and whether the call holds it.
func (c *Call) Fence(resource policy.Resource) (number int64, held bool) {
	for _, lock := range c.locks {
		if lock.Resource == resource.Canonical() {
			return lock.Fence()
		}
	}
	return 0, false
}
