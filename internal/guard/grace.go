package guard

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/idempotency/idempotency/internal/lease"
)

// detach lets the handler outlive its caller by the grace, so that the work reaches
// an outcome for the retry to get. stop, unless nil, frees the timer of its deadline.
func (c *Call) detach() (stop context.CancelFunc) {
	if c.Policy.Grace > 0 {
		c.ctx = context.WithoutCancel(c.caller)
		if deadline, ok := c.caller.Deadline(); ok {
			c.ctx, stop = context.WithDeadline(c.ctx, deadline.Add(c.Policy.Grace))
		}
	}
	c.ctx, c.cancel = context.WithCancelCause(c.ctx)
	if c.cancellable.Store(true); c.leaseLost.Load() {
		c.cancel(lease.ErrLost)
	}
	return stop
}

func (c *Call) watchCaller() {
	if c.journal != nil {
		c.holder.WatchCaller(0) // it may get no grace
	} else {
		c.holder.WatchCaller(c.Policy.Grace)
	}
}

// CallerLeft cancels the handler one grace later. If the handler is still running
// one lease after that, it counts as hung.
func (c *Call) CallerLeft() {
	c.holder.GiveUpIn(c.Policy.Grace + c.Policy.Lease)
	if c.journal != nil && !c.journal.deservesGrace(c.ctx) {
		c.cancel(context.Cause(c.caller))
	}
	// After a caller's deadline, the handler's own deadline ends its context.
	if lease.Sleep(c.ctx, c.Policy.Grace) && !errors.Is(c.caller.Err(), context.DeadlineExceeded) {
		c.cancel(nil)
	}
}

// maxInGrace bounds the calls of one resumable method that run on without a
// caller. In an overload they would otherwise take the capacity that callers who
// are still there need. Those that are cancelled lose nothing: a retry resumes them.
const maxInGrace = 8

// graceCount is kept for each resumable method.
type graceCount struct {
	running atomic.Int64
	left    atomic.Int64 // callers, in the last second
}

// deservesGrace reports whether a run whose caller has left should go on. Before
// its first step there is nothing to finish, and a Once must not be cut short.
func (j *journal) deservesGrace(running context.Context) bool {
	if inOnce := j.inOnce.Load(); inOnce || !j.begun.Load() {
		return inOnce
	}
	stored, _ := j.call.guard.inGrace.LoadOrStore(j.call.Policy.Method, new(graceCount))
	count := stored.(*graceCount)
	time.AfterFunc(time.Second, func() { count.left.Add(-1) })
	// While an overload lasts, first runs get no grace, or they would hold up the
	// recovery. Resumed ones do, or a step that outlasts its callers would never end.
	overloaded := count.left.Add(1) > maxInGrace && !j.call.Takeover()
	if count.running.Add(1) > maxInGrace || overloaded {
		count.running.Add(-1)
		return false
	}
	context.AfterFunc(running, func() { count.running.Add(-1) })
	return true
}
