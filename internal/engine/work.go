package engine

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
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
	readAt time.Time // when the last read was sent

	life atomic.Pointer[lifetime]

	mu      sync.Mutex // guards the rest, and the mutable fields of its claims
	started bool
	lost    bool
	ended   bool
	failure error // of the store, during this call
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

func (w *Work) hasStarted() bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.started
}

// noteFailure spares the call a second timeout: its remaining writes go
// straight to the background.
func (w *Work) noteFailure(err error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.failure = err
	w.engine.failedAt.Store(new(time.Now()))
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
	w.mu.Lock()
	w.ended = true
	if life := w.life.Load(); life != nil {
		life.end()
	}
	w.mu.Unlock()
	w.engine.active.Add(-1)
}
