package engine

import (
	"context"
	"errors"
	"time"
)

// lifetime is the part of a handler's context that can end. Its timers and its
// watch on the caller cost more than the rest of a quick call, so it is made
// only when the handler asks, or the call has lasted a while.
type lifetime struct {
	context.Context
	cancel       context.CancelCauseFunc
	stopDeadline context.CancelFunc
	stopWatching func() bool

	// Guarded by Work.mu.
	callerLeft time.Time
	grace      *time.Timer
}

// handlerContext keeps the caller's values, and ends one grace after the
// caller's context does or when a lease is lost.
type handlerContext Work

// Start returns the handler's context, or fails if a lease is lost already.
func (w *Work) Start() (context.Context, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.lost {
		return nil, ErrLeaseLost
	}
	w.started = true
	return (*handlerContext)(w), nil
}

func (c *handlerContext) Deadline() (time.Time, bool) {
	deadline, ok := c.caller.Deadline()
	if ok {
		deadline = deadline.Add(c.terms.Grace)
	}
	return deadline, ok
}

func (c *handlerContext) Done() <-chan struct{} { return (*Work)(c).lifetime().Done() }

func (c *handlerContext) Err() error { return (*Work)(c).lifetime().Err() }

func (c *handlerContext) Value(key any) any {
	if life := c.life.Load(); life != nil {
		return life.Value(key)
	}
	return context.WithoutCancel(c.caller).Value(key)
}

func (w *Work) lifetime() *lifetime {
	if life := w.life.Load(); life != nil {
		return life
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if life := w.life.Load(); life != nil {
		return life
	}
	life, ctx := new(lifetime), w.caller
	if w.terms.Grace > 0 {
		ctx = context.WithoutCancel(ctx)
		if deadline, ok := (*handlerContext)(w).Deadline(); ok {
			ctx, life.stopDeadline = context.WithDeadline(ctx, deadline)
		}
	}
	life.Context, life.cancel = context.WithCancelCause(ctx)
	life.stopWatching = context.AfterFunc(w.caller, w.beginGrace)
	w.life.Store(life)
	if w.lost {
		life.cancel(ErrLeaseLost)
	}
	if w.ended {
		life.end()
	}
	return life
}

func (w *Work) beginGrace() {
	w.mu.Lock()
	defer w.mu.Unlock()
	life := w.life.Load()
	life.callerLeft = time.Now()
	byDeadline := life.stopDeadline != nil && errors.Is(w.caller.Err(), context.DeadlineExceeded)
	if !w.ended && !byDeadline {
		life.grace = time.AfterFunc(w.terms.Grace, func() { life.cancel(nil) })
	}
}

// hung reports whether the handler has outlived its context by a lease.
func (w *Work) hung() bool {
	life := w.lifetime()
	w.mu.Lock()
	defer w.mu.Unlock()
	return !life.callerLeft.IsZero() && time.Since(life.callerLeft) >= w.terms.Grace+w.terms.Lease
}

// end frees the lifetime's timers. The caller holds Work.mu.
func (life *lifetime) end() {
	life.stopWatching()
	life.cancel(nil)
	if life.grace != nil {
		life.grace.Stop()
	}
	if life.stopDeadline != nil {
		life.stopDeadline()
	}
}
