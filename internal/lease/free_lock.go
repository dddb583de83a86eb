package lease

import (
	"hash/crc32"
	"sync/atomic"
	"time"

	"github.com/idempotency/idempotency/internal/record"
	"github.com/idempotency/idempotency/internal/store"
)

// This file spares a free lock its own round trips. It is claimed alongside the
// call's key, on a guess at what its record holds.

// unfairTime is how long a server goes on taking a lock without looking for another's reservation.
const unfairTime = 25 * time.Millisecond

// earlyLock is a try at a lock, made while the call's key is being claimed. It has
// a holder of its own, which never waits, and whose failures are not the call's.
type earlyLock struct {
	holder Holder
	await  func() // before the rest is read
	lease  *Lease
	err    error
}

// lockEarly does nothing if the store is busy, since the try may be wasted.
func (h *Holder) lockEarly(name string) {
	early, terms := &earlyLock{holder: Holder{tentative: true}}, h.terms
	if terms.WaitUntil = (time.Time{}); h.manager.pacer.hasRoom() && h.manager.Open(h.caller, &early.holder, terms) == nil {
		h.early, early.await = early, alongside(func() { early.lease, early.err = early.holder.Lock(name, nil) })
	}
}

// takeEarlyLock makes the try's outcome the call's own. With ErrRunning the call must ask again.
func (h *Holder) takeEarlyLock() (*Lease, error) {
	early := h.early
	early.await()
	h.early = nil
	h.manager.holders.Add(-1)
	h.SawRival.CompareAndSwap(false, early.holder.SawRival.Load())
	h.failure.CompareAndSwap(nil, early.holder.failure.Load())
	if l := early.lease; l != nil {
		h.add(l)
		l.announce()
	}
	return early.lease, early.err
}

// dropEarlyLock gives the lock back in the background, so that a duplicate never waits for it.
func (h *Holder) dropEarlyLock() {
	if early := h.early; early != nil {
		h.early = nil
		go func() { early.await(); early.holder.Close() }()
	}
}

// lastRelease is the record with which this process last freed a lock.
type lastRelease struct {
	name           string
	value          []byte
	at, sawNoRival time.Time
}

// lastReleases forgets a lock when another needs its slot.
type lastReleases [4096]atomic.Pointer[lastRelease]

func (r *lastReleases) slot(name string) *atomic.Pointer[lastRelease] {
	return &r[crc32.ChecksumIEEE([]byte(name))%uint32(len(r))]
}

// guessLock returns what a free lock probably holds. If a waiter on another
// server could be next, it reads the lock and its reservation instead.
func (h *Holder) guessLock(req *Request) *observation {
	last := h.manager.releases.slot(req.Name).Load()
	if last == nil || last.name != req.Name || time.Since(last.at) >= lockRetention {
		last = new(lastRelease) // a lock with no record has no waiters
	}
	switch {
	case h.SawRival.Load():
		return h.read(req)
	case time.Since(last.sawNoRival) < unfairTime:
		req.lock.sawNoRival = last.sawNoRival
	case time.Since(last.at) < reservationTTL: // after which a waiter would have taken it
		return h.read(req)
	}
	guess := observe(store.Entry{Value: last.value}, nil)
	guess.readAt = time.Now()
	return guess
}

// readClock starts to read the store's clock, for the fencing number of a claim that is
// being sent. The stored claim lacks that number until it is next written. If it never is,
// the next holder has seen this lease lapse by the same clock, and so has a greater one.
func (l *Lease) readClock() (await func() *observation) {
	var clock *observation
	wait := alongside(func() { clock = l.holder.get(l.request.Name) })
	return func() *observation {
		wait()
		l.fence = max(l.fence, clock.Now.UnixMicro())
		return clock
	}
}

// longFree reports whether a read showed a lock that any waiter would have taken by now.
func (o *observation) longFree() bool {
	return o != nil && o.State == record.Vacant && o.TTL <= lockRetention-reservationTTL
}
