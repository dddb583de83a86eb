package lease

import (
	"bytes"
	"errors"
	"time"

	"github.com/idempotency/idempotency/internal/record"
	"github.com/idempotency/idempotency/internal/store"
)

const (
	// A leader polls another server's claim at intervals that double between these.
	minPoll = 2 * time.Millisecond
	maxPoll = 50 * time.Millisecond
	// maxSwaps bounds a run of swaps that each lose to another writer.
	maxSwaps = 64
)

// Acquire claims a key. If another call holds it, Acquire waits for that call's
// outcome until the holder's WaitUntil. The lease must be settled.
func (h *Holder) Acquire(req *Request) (l *Lease, err error) {
	q, leading := h.manager.queues.join(req.Name, true)
	defer func() {
		if l == nil { // a lease stays the queue's leader until it ends
			h.manager.queues.leave(req.Name, leading)
		}
	}()
	if !leading && h.tentative {
		return nil, ErrRunning
	} else if !leading {
		h.aboutToWait(req)
		leading, err = h.follow(req, q)
	} else if req.NextLock != "" {
		h.lockEarly(req.NextLock)
	}
	if err == nil {
		l, err = h.lead(req, q)
	}
	if failure, ok := errors.AsType[*StoreError](err); ok {
		h.noteFailure(failure)
	}
	return l, err
}

// follow waits in the queue. It returns req's obstacle if the leader sees one,
// and no error once this call is the leader and still has no answer.
func (h *Holder) follow(req *Request, q *waitQueue) (leading bool, _ error) {
	defer h.Waited.add(time.Now())
	waitOver := time.NewTimer(time.Until(h.terms.WaitUntil))
	defer waitOver.Stop()
	// What was seen before this call came may have changed since. Only "running"
	// still holds, because a leader is polling or renewing that claim.
	beforeArrival := q.last()
	for {
		seen, changed := q.watch()
		// The wait counts only against a running call. Otherwise the leader is in
		// a store operation, whose answer is worth waiting for: timeUp stays nil.
		var timeUp <-chan time.Time
		if seen.running() {
			timeUp = waitOver.C
			h.SawRival.Store(true)
			if seen.Fingerprint != req.Fingerprint && !leading {
				seen = h.read(req) // that claim may just have been released
			}
		}
		if seen != beforeArrival && (!leading || !seen.running()) && (req.NoReplay || !seen.partial) {
			if err := req.obstacle(seen); err != nil && !errors.Is(err, ErrRunning) {
				return leading, err
			}
		}
		if leading {
			return true, nil
		}
		select {
		case <-q.free:
			leading = true // and look once more, for the last leader's outcome
		case <-changed:
		case <-timeUp:
			return false, ErrRunning
		case <-h.caller.Done():
			return false, h.caller.Err()
		}
	}
}

// lead talks to the store until req has a lease or an obstacle that waiting
// will not remove.
func (h *Holder) lead(req *Request, q *waitQueue) (*Lease, error) {
	seen := h.firstObservation(req, q)
	for swaps, waitedForOwner := 0, false; swaps < maxSwaps; {
		if seen.Status == record.StatusAbandoned && !waitedForOwner && h.manager.recovering() {
			// The outage that has just ended may be why the lease lapsed. Its owner
			// gets time for one more try at renewing or settling it.
			waitedForOwner = true
			h.SawRival.Store(true)
			if h.dropEarlyLock(); h.sleep(min(recoveryTime, time.Until(h.terms.WaitUntil))) {
				seen = h.read(req)
			}
		}
		obstacle := req.obstacle(seen)
		local := seen.err != nil && req.LocalIfStoreDown && !h.SawRival.Load() && !errors.Is(obstacle, ErrClosed)
		switch {
		case (obstacle == nil || local) && h.caller.Err() != nil:
			return nil, h.caller.Err()
		case local:
			h.noteFailure(obstacle)
			l := newLease(h, req, q, absent, time.Now())
			l.storeErr = obstacle
			return l.start(), nil
		case obstacle == nil:
			var l *Lease
			if l, seen = h.claim(req, q, seen); l != nil {
				return l, nil
			}
			swaps++
			continue
		}
		q.publish(seen)
		if !errors.Is(obstacle, ErrRunning) {
			return nil, obstacle
		}
		swaps = 0
		h.SawRival.Store(true)
		h.aboutToWait(req)
		if err := h.awaitPoll(req, q); err != nil {
			return nil, err
		}
		seen = h.read(req)
	}
	// Other calls keep winning the name, so to this caller it is in use.
	return nil, ErrRunning
}

// absent is the guess that lets a new key be claimed in one round trip. If it
// is wrong, the failed swap returns what is there.
var absent = observe(store.Entry{}, nil)

func (h *Holder) firstObservation(req *Request, q *waitQueue) *observation {
	latest, pending := q.last(), q.pending.Load()
	if pending != nil && !pending.over.Load() {
		// This process has settled the name, and the store does not show that yet.
		// An outcome means that a handler has run; a release means that none has.
		h.SawRival.CompareAndSwap(false, pending.kind == outcome)
		if err := pending.attempt(h.sender()); err != nil && latest != nil && latest.Finished() {
			return latest // of a local lease, which the store will never have
		} else if err != nil {
			return failed(err)
		}
	}
	switch {
	case latest.running() && latest.Fingerprint == req.Fingerprint && q.nextPoll.After(time.Now()):
		return latest // the last leader has only just polled
	case req.NeedsToken || h.manager.backlogged():
		// A token must exist, and a backlogged guard claims nothing but still answers duplicates.
		return h.read(req)
	case req.lock != nil:
		return h.guessLock(req)
	}
	return absent
}

// claim swaps a claim in for prior. It returns the lease, or else what it saw.
func (h *Holder) claim(req *Request, q *waitQueue, prior *observation) (*Lease, *observation) {
	switch {
	case h.manager.closed.Load():
		return nil, failed(ErrClosed)
	case h.manager.backlogged():
		return nil, failed(errBacklog)
	}
	sent := time.Now()
	l := newLease(h, req, q, prior, sent)
	// A call that would run without the store is better off with a claim on the primary alone.
	s := h.store(store.Hints{MayForget: req.LocalIfStoreDown, Done: record.Marker(req.Fingerprint), DoneSuffices: req.NoReplay, Large: req.Large})
	var awaitRead func() *observation
	if req.lock != nil {
		s.hints.Done = []byte{} // whatever stands in the way, its TTL is read next
		if prior.Now.IsZero() && req.lock.sawNoRival.IsZero() {
			awaitRead = l.readClock()
		}
	}
	entry, swapped, err := s.swap(sent, req.Name, prior.Value, l.written, l.ttl())
	var read *observation
	if awaitRead != nil {
		if read = awaitRead(); read.err != nil && swapped {
			err = errNoClock
		}
	}
	h.StoreTime.add(sent)
	if err == nil && !swapped && read.longFree() && bytes.Equal(read.Value, entry.Value) {
		return nil, read // only the guess was wrong
	}
	if err == nil && swapped || req.LocalIfStoreDown && errors.Is(err, store.ErrUnreplicated) {
		return l.start(), nil
	}
	return nil, l.refused(&entry, err)
}

// refused returns what a claim that failed has shown.
func (l *Lease) refused(entry *store.Entry, err error) *observation {
	seen := observe(*entry, err)
	switch {
	case err == nil && l.request.lock != nil:
		l.holder.SawRival.CompareAndSwap(false, seen.State == record.Claimed)
		return l.holder.read(l.request) // a failed swap does not tell the store's clock
	case err != nil && !errors.Is(err, store.ErrNotApplied):
		// The claim may have landed, or may yet. Left there, it would make a call
		// that never ran read as abandoned.
		l.retryLater(l.release(false), err)
	}
	seen.partial = l.request.NoReplay && seen.State == record.Succeeded && len(seen.Sealed) == 0
	return seen
}

func (h *Holder) read(req *Request) *observation {
	defer h.StoreTime.add(time.Now())
	if req.lock != nil {
		return h.readLock(req)
	}
	return h.get(req.Name)
}

func (h *Holder) get(name string) *observation {
	sent := time.Now()
	seen := observe(h.store(store.Hints{}).get(sent, name))
	seen.readAt = sent
	return seen
}

// awaitPoll sleeps until the queue's next poll. It fails if waiting is over first.
func (h *Holder) awaitPoll(req *Request, q *waitQueue) error {
	now := time.Now()
	if !now.Before(h.terms.WaitUntil) {
		return ErrRunning
	}
	if !q.nextPoll.After(now) {
		q.pollInterval = min(max(minPoll, 2*q.pollInterval), maxPoll)
		if req.lock != nil && req.lock.value != nil {
			q.pollInterval = min(q.pollInterval, reservedPoll)
		}
		q.nextPoll = now.Add(q.pollInterval)
	}
	if !h.sleep(min(q.nextPoll.Sub(now), h.terms.WaitUntil.Sub(now))) {
		return h.caller.Err()
	}
	if q.nextPoll.After(h.terms.WaitUntil) {
		return ErrRunning
	}
	return nil
}

func (h *Holder) sleep(d time.Duration) bool {
	defer h.Waited.add(time.Now())
	return Sleep(h.caller, d)
}

func (h *Holder) aboutToWait(req *Request) {
	h.dropEarlyLock() // the call that has the key may need it
	if req.lock != nil && time.Now().Before(h.terms.WaitUntil) {
		req.lock.beforeWait()
	}
}
