package lease

import (
	"cmp"
	"errors"
	"time"

	"github.com/idempotency/idempotency/internal/record"
	"github.com/idempotency/idempotency/internal/store"
)

const (
	// lockRetention is how long a free lock keeps its record.
	lockRetention = time.Minute
	// reservationTTL, with four round trips, is how long a dead waiter can hold others up.
	reservationTTL = 250 * time.Millisecond
	// reservedPoll bounds the polling of the call that is next, since the lock stands idle until it looks.
	reservedPoll = 10 * time.Millisecond
)

// waiter is a call that wants a lock. Each server's queue is in order already.
// Between servers, the earliest waiter keeps a reservation, and later ones let it
// go first. That is a record of its own, whose fence is the waiter's arrival by
// the store's clock. It only orders calls: the lock's record alone excludes them.
type waiter struct {
	arrived    time.Time
	beforeWait func()
	sawNoRival time.Time // when the lock was last seen to be wanted by no other call
	ticket     int64     // the arrival, in the store's microseconds
	value      []byte    // of its reservation, while it has one
	expiry     time.Time // of that, and no later than in the store
}

// Lock claims a resource. A lock is a key that never has an outcome and that
// anyone may take over once its lease lapses. Close releases it. beforeWait is
// called whenever the call is about to wait.
func (h *Holder) Lock(name string, beforeWait func()) (*Lease, error) {
	if h.early != nil {
		if l, err := h.takeEarlyLock(); !errors.Is(err, ErrRunning) {
			return l, err
		}
	}
	w := &waiter{arrived: time.Now(), beforeWait: beforeWait}
	l, err := h.Acquire(&Request{Name: name, Retention: lockRetention, TakeOver: true, lock: w})
	if w.value != nil && time.Now().Before(w.expiry) && h.failure.Load() == nil {
		h.reserve(name, w.value, 0, 0)
	}
	return l, err
}

// readLock reads a lock and its reservation at the same time. A lock that is
// reserved for an earlier waiter reads as running.
func (h *Holder) readLock(req *Request) *observation {
	var next *observation
	name, w := req.Name, req.lock
	await := alongside(func() { next = h.get(name + "-next") })
	seen := h.get(name)
	await()
	if seen.err != nil {
		return seen
	}
	w.ticket = cmp.Or(w.ticket, seen.Now.Add(-time.Since(w.arrived)).UnixMicro())
	ttl := min(reservationTTL+4*time.Since(seen.readAt), time.Until(h.terms.WaitUntil))
	switch mine := w.value != nil && string(w.value) == string(next.Value); {
	case !mine && next.Fence != 0 && next.Fence <= w.ticket:
		w.value, w.expiry, seen.Status = nil, time.Time{}, record.StatusRunning
	case seen.running() && ttl > 0 && (!mine || next.TTL < ttl/2):
		w.expiry, w.value = time.Now().Add(ttl), h.reserve(name, next.Value, w.ticket, ttl)
	case !seen.running() && next.Fence == 0 && !h.SawRival.Load():
		w.sawNoRival = seen.readAt
	}
	return seen
}

// reserve tries to replace a reservation. The next poll shows whether it did.
func (h *Holder) reserve(name string, old []byte, ticket int64, ttl time.Duration) (value []byte) {
	value = (&record.Record{State: record.Vacant, Owner: record.NewOwner(), Fence: ticket}).Encode()
	_, _, _ = h.store(store.Hints{MayForget: true}).swap(time.Now(), name+"-next", old, value, ttl)
	return value
}
