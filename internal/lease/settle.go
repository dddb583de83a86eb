package lease

import (
	"context"
	"errors"
	"math/rand/v2"
	"time"

	"github.com/idempotency/idempotency/internal/event"
	"github.com/idempotency/idempotency/internal/record"
	"github.com/idempotency/idempotency/internal/store"
)

// Finish replaces the claim with an outcome. If the store fails, the write goes
// on in the background.
func (l *Lease) Finish(value []byte) {
	defer l.holder.StoreTime.add(time.Now())
	l.settle(l.outcome(value))
}

// FinishLater is Finish without waiting for the store.
func (l *Lease) FinishLater(value []byte) {
	m := l.holder.manager
	if m.backlogged() {
		l.Finish(value)
		return
	}
	m.pending.Add(1)
	wasHeld := l.stopRenewing() // now, or closing the holder would find the lease unsettled
	go func() {
		defer m.pending.Add(-1)
		l.write(l.outcome(value), wasHeld)
	}()
}

// Release gives the name back after a handler that did nothing, so that a retry runs.
// It reports false if another call may have had the name in the meantime, or if the
// handler's transaction committed after all.
func (l *Lease) Release() bool { return l.settle(l.release(true)) }

// Cancel gives the name back when the handler never started.
func (l *Lease) Cancel() { l.settle(l.release(false)) }

// Suspend leaves the claim, with new details, for a retry to resume. It is
// stored for only its retention, so its lease has lapsed from the start. It reports as Release does.
func (l *Lease) Suspend(details []byte) bool {
	r := record.Record{State: record.Claimed, Fingerprint: l.request.Fingerprint, Owner: record.NewOwner(), Retention: l.request.Retention, Details: details}
	// A claim that is gone may have been resumed and undone, and must not come back.
	return l.settle(write{value: r.Encode(), ttl: r.Retention, needsClaim: true, kind: release, mayForget: true})
}

// Stage writes the outcome through a handler's transaction. It fails with
// ErrLost unless that replaces this very claim. value must be unique.
func (l *Lease) Stage(ctx context.Context, tx store.Store, value []byte) error {
	l.mu.Lock()
	l.staged = value // before the write, so that a renewal which meets it knows it
	l.mu.Unlock()
	w := l.outcome(value)
	w.needsClaim = true
	return l.swap(func(_ time.Time, name string, old, value []byte, ttl time.Duration) (store.Entry, bool, error) {
		return tx.Swap(ctx, name, old, value, ttl)
	}, &w)
}

// Committed ends a lease whose staged outcome is in the store.
func (l *Lease) Committed() {
	l.stopRenewing()
	l.leaveQueue()
}

// settle ends the lease with w, and lets the next call in the queue lead.
// It reports whether the name was still this lease's.
func (l *Lease) settle(w write) bool { return l.write(w, l.stopRenewing()) }

func (l *Lease) write(w write, wasHeld bool) bool {
	defer l.leaveQueue()
	var err error
	switch failure := l.holder.failure.Load(); {
	case l.storeErr != nil:
		// A local lease writes nothing, but its followers still get its outcome.
	case failure != nil:
		err = *failure
	default:
		err = l.send(leaseHolder, &w)
	}
	switch {
	case err == nil && w.kind == outcome:
		l.queue.publishWrite(w.value, w.ttl)
	case err == nil && l.request.lock != nil:
		l.holder.manager.releases.slot(l.request.Name).Store(&lastRelease{l.request.Name, w.value, time.Now(), l.request.lock.sawNoRival})
	case errors.Is(err, ErrLost) && wasHeld:
		l.holder.manager.report(l, event.LeaseLost, ErrLost)
	case needsRetry(err):
		l.holder.noteFailure(err)
		l.retryLater(w, err)
	}
	return err == nil || needsRetry(err) && !l.mayBeReplaced()
}

// mayBeReplaced is for when the store cannot tell whether another call has taken over.
func (l *Lease) mayBeReplaced() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.request.replaceable() && time.Since(l.began) >= l.renewedAt+l.holder.terms.Lease
}

func (l *Lease) outcome(value []byte) write {
	// A forgotten outcome reads as abandoned, and only a takeover runs that again.
	return write{value: value, ttl: l.request.Retention, kind: outcome, mayForget: !l.request.replaceable()}
}

// release returns the write that undoes the claim. It never deletes the record
// or restores the prior bytes, since a late copy of the claim would then land.
func (l *Lease) release(handlerRan bool) write {
	fence, _ := l.Fence()
	vacant := record.Record{State: record.Vacant, Owner: record.NewOwner(), Fence: fence}
	// A refused claim may be on a replica that is being promoted, so its release must get there too.
	mayForget := handlerRan || l.request.lock != nil || l.request.LocalIfStoreDown
	w, prior := write{value: vacant.Encode(), ttl: record.ReleasedTTL, kind: release, mayForget: mayForget}, l.prior.Record
	switch {
	case l.request.lock != nil:
		w.ttl = lockRetention
	case l.Takeover() && (l.request.Transactional || l.request.Resume != nil && handlerRan):
		// Neither run committed, or this one undid the earlier: nothing is in doubt.
		w.value = prior.Reopened()
	case prior.State == record.Issued || prior.State == record.Claimed:
		// A token stays valid and an abandoned call stays abandoned, unless it has
		// expired meanwhile. If no time is left, the store keeps it for a millisecond.
		prior.Revision = rand.Uint32() // for new bytes
		if handlerRan {
			prior.Owner = record.NewOwner() // its former owner may no longer finish
		}
		w.ifExpired, w.value, w.ttl = w.value, prior.Encode(), l.prior.TTL-time.Since(l.began)
	}
	return w
}
