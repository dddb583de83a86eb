package lease

import (
	"context"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/idempotency/idempotency/internal/store"
)

// Terms apply to all the leases of one call.
type Terms struct {
	// Method and Labels say in events and the log which call it is.
	Method string
	Labels []slog.Attr
	Lease  time.Duration
	// WaitUntil is when the call stops waiting for other calls.
	WaitUntil time.Time
	// Owner is told when one of the leases is lost, and after WatchCaller when the caller leaves.
	Owner interface {
		LeaseLost()
		CallerLeft()
	}
}

// Holder acquires one call's leases: at most one key, and any number of locks.
type Holder struct {
	Waited    Stopwatch // for other calls
	StoreTime Stopwatch
	// SawRival is set once another call is known to have had one of the names.
	// This call must then not run without the store.
	SawRival atomic.Bool

	manager *Manager
	caller  context.Context
	terms   Terms
	early   *earlyLock
	// tentative is set for an early lock's own holder. Its lease is not announced as
	// running, so even a follower that will not wait for a handler waits for it.
	tentative bool

	// failure is set once the store has failed this call. Its remaining writes
	// then go straight to the background, which spares it a second timeout.
	failure atomic.Pointer[error]

	watch deferral

	mu      sync.Mutex // guards the rest
	latest  *Lease     // through which the earlier ones are found
	unwatch func() bool
	hung    *time.Timer
	closed  bool
}

// Stopwatch adds up time that any goroutine may spend.
type Stopwatch struct{ total atomic.Int64 }

// Total is the time so far.
func (s *Stopwatch) Total() time.Duration { return time.Duration(s.total.Load()) }

func (s *Stopwatch) add(since time.Time) { s.total.Add(int64(time.Since(since))) }

// Open starts a call on a new holder. Drain waits for the call until the holder is closed.
func (m *Manager) Open(caller context.Context, h *Holder, terms Terms) error {
	if m.holders.Add(1); m.closed.Load() {
		m.holders.Add(-1)
		return &StoreError{ErrClosed}
	}
	h.manager, h.caller, h.terms = m, caller, terms
	return nil
}

// WatchCaller has the owner told if the caller leaves before Close. An owner that
// would then wait a while, its grace, may be told a twentieth of that late.
func (h *Holder) WatchCaller(grace time.Duration) {
	h.watch.owner = h
	h.manager.timers.add(&h.watch, grace)
}

func (h *Holder) startTimers() {
	h.mu.Lock()
	defer h.mu.Unlock()
	if !h.closed {
		h.unwatch = context.AfterFunc(h.caller, h.terms.Owner.CallerLeft)
	}
}

// GiveUpIn stops renewing the leases after d, so that a call which hangs stops
// reading as running. It can still settle them unless they are taken over.
func (h *Holder) GiveUpIn(d time.Duration) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if latest := h.latest; !h.closed {
		h.hung = time.AfterFunc(d, func() {
			for l := latest; l != nil; l = l.earlier {
				l.lose()
			}
		})
	}
}

// Close releases the locks, all at once. The key must be settled first.
func (h *Holder) Close() {
	defer h.manager.holders.Add(-1)
	h.watch.withdraw()
	h.mu.Lock()
	if h.closed = true; h.hung != nil {
		h.hung.Stop()
	}
	if h.unwatch != nil {
		h.unwatch()
	}
	h.mu.Unlock()
	h.dropEarlyLock()
	for l := h.latest; l != nil; l = l.earlier {
		// An early lock's own holder has not heard how the store has fared since.
		l.holder.failure.CompareAndSwap(nil, h.failure.Load())
		if l.request.lock == nil {
			l.lose() // does nothing unless a panic has left the key unsettled
		} else if l.earlier != nil && l.earlier.request.lock != nil {
			defer alongside(func() { l.Release() })()
		} else {
			l.Release() // the last needs no goroutine
		}
	}
}

func (h *Holder) add(l *Lease) {
	h.mu.Lock()
	defer h.mu.Unlock()
	l.earlier, h.latest = h.latest, l
}

// alongside starts f on another goroutine, and returns a function that waits for it.
func alongside(f func()) (wait func()) {
	var done sync.WaitGroup
	done.Go(f)
	return done.Wait
}

func (h *Holder) store(hints store.Hints) *paced {
	return &paced{h.manager, h.caller, h.sender(), hints}
}

// sender puts a call that has a lease ahead of new ones.
func (h *Holder) sender() sender {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.latest == nil {
		return newCall
	}
	return leaseHolder
}

func (h *Holder) noteFailure(err error) {
	h.failure.Store(&err)
	h.manager.failedAt.Store(new(time.Now()))
}
