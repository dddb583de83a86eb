package engine

import (
	"bytes"
	"context"
	"errors"
	"time"

	"github.com/idempotency/idempotency/internal/record"
	"github.com/idempotency/idempotency/internal/store"
)

const (
	renewalsPerLease = 3
	shortLease       = 10 * nurseryTime
	renewalRetry     = 250 * time.Millisecond
)

var errContended = errors.New("the record keeps changing")

// Claim is the right to run. Its owner must Finish or Release it.
type Claim struct {
	work  *Work
	room  *room
	first sight  // the claim as first written
	prior *sight // what it replaced
	sent  time.Time
	place int // in the nursery, counting from 1, guarded by its lock

	lock, transactional bool

	// Guarded by work.mu, which is never held across a store operation: every
	// write is a swap, so they may race.
	last     []byte // the best guess at the stored bytes
	staged   []byte // the outcome that the handler's transaction wrote
	revision uint32
	renewal  *time.Timer
	lapse    *time.Timer // of a lock
	retired  bool        // renewal is over
	hasTurn  bool
}

// proposal returns the claim that would replace prior.
func (w *Work) proposal(req *Request, prior *sight) sight {
	r := record.Record{State: record.Claimed, Fingerprint: req.Fingerprint, Owner: record.NewOwner(), Retention: req.Retention}
	if req.lock {
		// It exceeds every earlier number of this lock: by the record while there
		// is one, and by the store's clock when that has expired or been lost.
		r.Fence = max(prior.record.Fence+1, prior.Now.UnixMicro())
	}
	// The claim outlives its lease, so that a crash reads as abandoned, not new.
	return sight{Entry: store.Entry{Value: r.Encode(), TTL: w.terms.Lease + req.Retention}, record: r}
}

// Takeover reports whether the claim replaced an abandoned one.
func (c *Claim) Takeover() bool { return c.prior.record.State == record.Claimed }

// Fence is a lock's fencing number.
func (c *Claim) Fence() int64 { return c.first.record.Fence }

// hold keeps up a claim that the store has accepted.
func (c *Claim) hold() {
	c.hasTurn = true
	switch lease := c.work.terms.Lease; {
	case c.lock && time.Since(c.sent) >= lease:
		c.lose() // after such a pause its fencing number may be stale
	case c.lock || lease < shortLease:
		c.startTimers()
	default:
		c.work.engine.nursery.add(c)
	}
}

func (c *Claim) startTimers() {
	c.work.lifetime() // to note when the caller leaves
	c.work.mu.Lock()
	defer c.work.mu.Unlock()
	if c.retired {
		return
	}
	lease := c.work.terms.Lease
	c.renewal = time.AfterFunc(time.Until(c.sent.Add(lease/renewalsPerLease)), c.renew)
	if c.lock {
		// Counted from the send, this ends no later than the store's lease.
		c.lapse = time.AfterFunc(time.Until(c.sent.Add(lease)), c.lose)
	}
}

func (c *Claim) renew() {
	w := c.work
	w.mu.Lock()
	c.revision++
	next := c.first.record
	next.Revision = c.revision
	retired := c.retired
	w.mu.Unlock()
	if retired {
		return
	}
	if w.hung() {
		c.lose()
		return
	}

	sent, pause := time.Now(), w.terms.Lease/renewalsPerLease
	renewed := write{claim: c, kind: renews, value: next.Encode(), ttl: c.first.TTL}
	owned, err := renewed.apply(w.engine.storeContext(sent), w.engine.store)
	if err != nil {
		c.report(RenewalFailed, err)
		pause = min(pause, renewalRetry)
	} else if !owned {
		c.lose()
		return
	}

	w.mu.Lock()
	defer w.mu.Unlock()
	if c.retired {
		return
	}
	if err == nil {
		c.last = renewed.value
		if c.lock {
			c.lapse.Reset(time.Until(sent.Add(w.terms.Lease)))
		}
	}
	c.renewal.Reset(time.Until(sent.Add(pause)))
}

// retire ends renewal, and reports whether it was going on.
func (c *Claim) retire() bool {
	c.work.engine.nursery.remove(c)
	c.work.mu.Lock()
	defer c.work.mu.Unlock()
	if c.retired {
		return false
	}
	c.retired = true
	if c.renewal != nil {
		c.renewal.Stop()
	}
	if c.lapse != nil {
		c.lapse.Stop()
	}
	return true
}

// lose tells the handler that another call may now have the name.
func (c *Claim) lose() {
	if !c.retire() {
		return
	}
	w := c.work
	w.mu.Lock()
	w.lost = true
	w.mu.Unlock()
	w.lifetime().cancel(ErrLeaseLost)
	c.leaveRoom()
	c.report(LeaseLost, ErrLeaseLost)
}

func (c *Claim) leaveRoom() {
	c.work.mu.Lock()
	hadTurn := c.hasTurn
	c.hasTurn = false
	c.work.mu.Unlock()
	if hadTurn {
		c.room.leave(true)
	}
}

// owns reports whether stored bytes are this claim. Unless strict, so is what
// stands where the claim never arrived or a failover forgot it.
func (c *Claim) owns(stored []byte, strict bool) bool {
	if stored == nil || bytes.Equal(stored, c.prior.Value) {
		return !strict
	}
	r, err := record.Decode(stored)
	return err == nil && r.State == record.Claimed && r.Owner == c.first.record.Owner
}

// Stage writes the outcome through a handler's transaction, and fails with
// ErrLeaseLost unless that replaces this very claim. value must be unique.
func (c *Claim) Stage(ctx context.Context, tx store.Store, value []byte) error {
	staged := write{claim: c, kind: stages, value: value, ttl: c.first.record.Retention}
	owned, err := staged.apply(ctx, tx)
	if err != nil {
		return err
	}
	if !owned {
		return ErrLeaseLost
	}
	c.work.mu.Lock()
	defer c.work.mu.Unlock()
	c.staged = value
	return nil
}

func (c *Claim) isStaged() bool {
	c.work.mu.Lock()
	defer c.work.mu.Unlock()
	return c.staged != nil
}

// Leave ends a claim whose staged outcome has been committed.
func (c *Claim) Leave() {
	c.retire()
	c.leaveRoom()
}

func (c *Claim) report(kind IncidentKind, err error) {
	c.work.engine.report(Incident{Kind: kind, Method: c.work.terms.Method, Name: c.room.name, Err: err})
}
