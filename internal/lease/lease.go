package lease

import (
	"errors"
	"sync"
	"time"

	"github.com/idempotency/idempotency/internal/event"
	"github.com/idempotency/idempotency/internal/record"
)

const (
	// renewalsPerLease lets a lease survive a renewal that times out.
	renewalsPerLease = 3
	renewalRetry     = 250 * time.Millisecond
)

// ErrLost means that a key or lock may have passed to another call.
var ErrLost = errors.New("idempotency: the lease on a key or lock was lost")

// Lease is the right to run. It is renewed until it is settled or lost.
type Lease struct {
	holder   *Holder
	earlier  *Lease // of the same holder
	queue    *waitQueue
	request  *Request
	prior    *observation // what the claim replaced
	began    time.Time    // no later than the store began counting the lease
	storeErr error        // set for a local lease
	timers   deferral

	// mu guards the rest. It is never held across a store operation, so a slow
	// renewal cannot hold up the outcome.
	mu          sync.Mutex
	owner       record.Owner // with the next three, the claim
	revision    uint32
	fence       int64
	details     []byte
	written     []byte        // the last claim known to be stored, which the next swap expects
	renewedAt   time.Duration // when that was sent, counted from began as keptUntil is
	keptUntil   time.Duration // before this, no expiry can explain a missing record
	staged      []byte        // the outcome that the handler's transaction wrote
	held        bool          // neither settled nor lost
	leading     bool
	renewTimer  *time.Timer
	expiryTimer *time.Timer // of a lock or a resumable call
}

func newLease(h *Holder, req *Request, q *waitQueue, prior *observation, now time.Time) *Lease {
	l := &Lease{holder: h, queue: q, request: req, prior: prior, began: now, owner: record.NewOwner(), details: req.Details}
	if req.Resume != nil && prior.Status == record.StatusUnfinished {
		l.details, _ = req.Resume(&prior.Record) // which obstacle has seen succeed
	}
	if req.lock != nil {
		// The number exceeds every earlier one of this lock: by the record while
		// there is one, and by the store's clock once that has expired or been lost.
		// It is as old as the read of that clock, so the lease counts from then.
		// For a guess, claim reads the clock.
		l.fence, l.began = max(prior.Fence+1, prior.Now.UnixMicro()), prior.readAt
	}
	l.written = l.encodeClaim()
	return l
}

func (l *Lease) encodeClaim() []byte {
	req := l.request
	return (&record.Record{State: record.Claimed, Fingerprint: req.Fingerprint, Owner: l.owner, Revision: l.revision, Retention: req.Retention, Fence: l.fence, Details: l.details}).Encode()
}

// ttl is the time for which a claim is stored.
func (l *Lease) ttl() time.Duration { return l.holder.terms.Lease + l.request.Retention }

// leastLife is how long a stored claim is sure to leave some record, even if
// another call takes it over and releases it.
func (l *Lease) leastLife() time.Duration {
	return l.holder.terms.Lease + min(l.request.Retention, record.ReleasedTTL)
}

// Takeover reports whether the lease replaced an abandoned or unfinished claim.
func (l *Lease) Takeover() bool {
	return l.prior.Status == record.StatusAbandoned || l.prior.Status == record.StatusUnfinished
}

// Details returns those of the claim.
func (l *Lease) Details() []byte {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.details
}

// Update stores the claim with new details. It succeeds only if the store still
// has this very claim, and the lease is then good for some time yet.
func (l *Lease) Update(details []byte) error {
	l.mu.Lock()
	l.details = details
	l.mu.Unlock()
	sent := time.Now()
	err := l.send(leaseHolder, &write{needsClaim: true})
	l.holder.StoreTime.add(sent)
	if errors.Is(err, ErrLost) || time.Since(sent) >= l.holder.terms.Lease {
		l.lose()
		return ErrLost
	}
	return err
}

// StoreError is nil unless the lease is local. The store failed to grant a local
// lease, which writes nothing and only keeps out this process's other calls.
func (l *Lease) StoreError() error { return l.storeErr }

// Fence returns a lock's fencing number, and whether the lock is still held.
func (l *Lease) Fence() (number int64, held bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.fence, l.held
}

// start tells the followers of a granted lease, and begins to renew it.
func (l *Lease) start() *Lease {
	h, term := l.holder, l.holder.terms.Lease
	l.queue.nextPoll, l.queue.pollInterval = time.Time{}, 0
	l.held, l.leading, l.keptUntil = true, true, l.leastLife()
	age := time.Since(l.began)
	l.timers.owner = l
	h.manager.timers.add(&l.timers, term/renewalsPerLease-age)
	if h.add(l); !h.tentative {
		l.announce()
	}
	if l.request.lock != nil && age >= term {
		l.lose() // now, because the timer might not fire before the handler starts
	}
	return l
}

func (l *Lease) startTimers() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.held {
		return
	}
	term := l.holder.terms.Lease
	if l.storeErr == nil {
		l.renewTimer = time.AfterFunc(time.Until(l.began.Add(term/renewalsPerLease)), l.renew)
	}
	if l.request.lock != nil || l.request.Resume != nil {
		// Another call goes on from here once the lease lapses, so this one must
		// stop by then, even if it cannot reach the store to find out. The handler
		// of any other key is left to finish late.
		l.expiryTimer = time.AfterFunc(time.Until(l.began.Add(term)), l.lose)
	}
}

func (l *Lease) announce() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.leading {
		l.queue.publishWrite(l.written, l.ttl())
	}
}

func (l *Lease) renew() {
	sent, term := time.Now(), l.holder.terms.Lease
	pause := term / renewalsPerLease
	err := l.send(leaseHolder, &write{needsClaim: l.request.Transactional || l.request.Resume != nil, mayForget: !l.request.replaceable()})
	switch {
	case errors.Is(err, ErrLost):
		l.lose()
		return
	case errors.Is(err, errCommitted):
		return
	case err != nil:
		l.holder.manager.report(l, event.RenewalFailed, err)
		pause = min(pause, renewalRetry)
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.held {
		l.renewTimer.Reset(time.Until(sent.Add(pause)))
		if err == nil && l.expiryTimer != nil {
			l.expiryTimer.Reset(time.Until(sent.Add(term)))
		}
	}
}

// stopRenewing reports whether the lease was held until now.
func (l *Lease) stopRenewing() (was bool) {
	l.timers.withdraw()
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, timer := range []*time.Timer{l.renewTimer, l.expiryTimer} {
		if timer != nil {
			timer.Stop()
		}
	}
	was, l.held = l.held, false
	return was
}

// lose tells the call that another may now have the name.
func (l *Lease) lose() {
	if l.stopRenewing() {
		l.holder.terms.Owner.LeaseLost()
		l.leaveQueue()
		l.holder.manager.report(l, event.LeaseLost, ErrLost)
	}
}

func (l *Lease) leaveQueue() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.leading {
		l.leading = false
		l.holder.manager.queues.leave(l.request.Name, true)
	}
}
