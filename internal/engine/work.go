package engine

import (
	"context"
	"errors"
	"sync"
	"time"
)

// ErrLeaseLost is the cause with which a handler's context ends when its key
// or one of its locks may have passed to another call.
var ErrLeaseLost = errors.New("idempotency: the lease on a key or lock was lost")

// Terms are the times that govern one call.
type Terms struct {
	Method    string // labels incidents
	Lease     time.Duration
	Grace     time.Duration
	WaitUntil time.Time
}

// Work is one call's dealings with the engine: its claims, and the context in
// which its handler runs.
type Work struct {
	Waited    time.Duration
	StoreTime time.Duration
	// Contended is set once another attempt is known to have had the name.
	Contended bool

	engine *Engine
	caller context.Context
	terms  Terms
	locks  []*Claim

	stopWatching func() bool
	stopDeadline context.CancelFunc

	mu         sync.Mutex // guards the rest, and the mutable fields of its claims
	cancel     context.CancelCauseFunc
	lost       bool
	failure    error // of the store, during this call
	ended      bool
	callerLeft time.Time
	grace      *time.Timer
}

// Begin admits a call to e, unless e is closed. The work must then be ended.
func (w *Work) Begin(caller context.Context, e *Engine, terms Terms) error {
	e.active.Add(1)
	if e.closed.Load() {
		e.active.Add(-1)
		return ErrClosed
	}
	w.engine, w.caller, w.terms = e, caller, terms
	return nil
}

// Start returns the handler's context. It keeps the caller's values and ends
// one grace after the caller's does, or when a lease is lost. Start fails if
// one is lost already.
func (w *Work) Start() (context.Context, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.lost {
		return nil, ErrLeaseLost
	}
	ctx := w.caller
	if w.terms.Grace > 0 {
		ctx = context.WithoutCancel(ctx)
		if deadline, ok := w.caller.Deadline(); ok {
			ctx, w.stopDeadline = context.WithDeadline(ctx, deadline.Add(w.terms.Grace))
		}
	}
	ctx, w.cancel = context.WithCancelCause(ctx)
	if w.caller.Done() != nil {
		w.stopWatching = context.AfterFunc(w.caller, w.beginGrace)
	}
	return ctx, nil
}

func (w *Work) beginGrace() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.callerLeft = time.Now()
	byDeadline := w.stopDeadline != nil && errors.Is(w.caller.Err(), context.DeadlineExceeded)
	if !w.ended && !byDeadline {
		w.grace = time.AfterFunc(w.terms.Grace, func() { w.cancel(nil) })
	}
}

// hung reports whether the handler has outlived its context by a lease. The
// caller holds mu.
func (w *Work) hung() bool {
	return !w.callerLeft.IsZero() && time.Since(w.callerLeft) >= w.terms.Grace+w.terms.Lease
}

// noteFailure spares the call a second timeout: its remaining writes go
// straight to the background.
func (w *Work) noteFailure(err error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.failure = err
}

func (w *Work) storeFailure() error {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.failure
}

// End releases the work's locks and ends its context.
func (w *Work) End() {
	if len(w.locks) > 0 {
		var others sync.WaitGroup
		for _, lock := range w.locks[1:] {
			others.Go(lock.Release)
		}
		w.locks[0].Release()
		others.Wait()
	}
	if w.stopWatching != nil {
		w.stopWatching()
	}
	w.mu.Lock()
	w.ended = true
	if w.grace != nil {
		w.grace.Stop()
	}
	w.mu.Unlock()
	if w.cancel != nil {
		w.cancel(nil)
	}
	if w.stopDeadline != nil {
		w.stopDeadline()
	}
	w.engine.active.Add(-1)
}
