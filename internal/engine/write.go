package engine

import (
	"bytes"
	"context"
	"errors"
	"math/rand/v2"
	"sync/atomic"
	"time"

	"github.com/idempotency/idempotency/internal/record"
	"github.com/idempotency/idempotency/internal/store"
)

const (
	// maxPending is the backlog of writes at which new claims are refused.
	maxPending = 4096
	// maxRetryTime bounds a write's retries, as does the life of its claim.
	maxRetryTime = time.Hour
	firstRetry   = 10 * time.Millisecond
	lastRetry    = 400 * time.Millisecond
	// recoveryTime lets a pending write or a failed renewal have its next try.
	recoveryTime = lastRetry + 100*time.Millisecond
	// vacantTime outlasts the longest that TCP holds on to a late write.
	vacantTime = 15 * time.Minute
)

// write replaces a claim. Any number of attempts, in any order, leave the same record.
type write struct {
	claim *Claim
	kind  writeKind
	value []byte
	ttl   time.Duration
}

type writeKind int

const (
	renews writeKind = iota
	finishes
	stages // finishes in a handler's transaction
	vacates
	restores // vacates by putting back what the claim replaced
)

// pendingWrite is a write that has failed, and is retried in the background.
type pendingWrite struct {
	write
	landed atomic.Bool
}

// Finish records an outcome. If the store fails, the write goes on in the background.
func (c *Claim) Finish(value []byte) {
	start := time.Now()
	c.outcome(value).settle(start)
	c.work.StoreTime += time.Since(start)
}

// FinishLater is Finish without waiting for the store.
func (c *Claim) FinishLater(value []byte) {
	e, w := c.work.engine, c.outcome(value)
	if e.backlogged() {
		w.settle(time.Now())
		return
	}
	e.pending.Add(1)
	go func() {
		defer e.pending.Add(-1)
		w.settle(time.Now())
	}()
}

// Release gives the claim back, so that a retry runs.
func (c *Claim) Release() {
	c.vacancy().settle(time.Now())
}

func (c *Claim) outcome(value []byte) write {
	return write{claim: c, kind: finishes, value: value, ttl: c.first.record.Retention}
}

// vacancy puts back what the claim replaced, in new bytes, so that a late copy
// of the claim no longer matches.
func (c *Claim) vacancy() write {
	prior := c.prior.record
	switch {
	case c.lock || prior.State != record.Issued && prior.State != record.Claimed:
		value, ttl := c.vacant()
		return write{claim: c, kind: vacates, value: value, ttl: ttl}
	case c.transactional && c.Takeover():
		value, ttl := Reopen(prior)
		return write{claim: c, kind: vacates, value: value, ttl: ttl}
	}
	// A token keeps its end, and an abandoned call stays abandoned.
	prior.Revision = rand.Uint32()
	if c.work.hasStarted() {
		prior.Owner = record.NewOwner() // its former owner has been overruled
	}
	return write{claim: c, kind: restores, value: prior.Encode(), ttl: c.prior.TTL - time.Since(c.sent)}
}

func (c *Claim) vacant() ([]byte, time.Duration) {
	vacant := record.Record{State: record.Vacant, Owner: record.NewOwner(), Fence: c.Fence()}
	if c.lock {
		return vacant.Encode(), lockRetention
	}
	return vacant.Encode(), vacantTime
}

// Reopen returns the record that lets r's call run again, and its time to live.
// It is an issued one because the key may have been a token. Unlike a new
// token, it has a fingerprint.
func Reopen(r record.Record) ([]byte, time.Duration) {
	open := record.Record{State: record.Issued, Fingerprint: r.Fingerprint, Owner: record.NewOwner()}
	return open.Encode(), vacantTime
}

// apply swaps the value in, and reports false if the name is another's by now.
func (w write) apply(ctx context.Context, s store.Store) (owned bool, err error) {
	c := w.claim
	// A transaction may commit only under a claim that never left the store.
	strict := w.kind == stages || w.kind == renews && c.transactional
	c.work.mu.Lock()
	old := c.last
	c.work.mu.Unlock()
	for range maxSwaps {
		value, ttl := w.value, w.ttl
		if old == nil && w.kind == restores {
			// It has expired, and must not come back.
			value, ttl = c.vacant()
		}
		current, swapped, err := s.Swap(ctx, c.room.name, old, value, ttl)
		if errors.Is(err, store.ErrUnreplicated) && (w.kind == vacates || w.kind == restores) {
			return true, nil // a release that a failover forgets only reads as abandoned
		}
		if err != nil || swapped {
			return swapped, err
		}
		old = current.Value
		c.work.mu.Lock()
		staged, retired := c.staged, c.retired
		c.work.mu.Unlock()
		if !c.owns(old, strict) || w.kind == renews && retired {
			return w.kind != stages && staged != nil && bytes.Equal(old, staged), nil
		}
	}
	return false, errContended
}

// attempt tries the write, unless an earlier attempt has succeeded.
func (w *pendingWrite) attempt() error {
	if w.landed.Load() {
		return nil
	}
	e := w.claim.work.engine
	_, err := w.apply(e.storeContext(time.Now()), e.store)
	if err == nil {
		w.landed.Store(true)
	}
	return err
}

// settle ends a held claim with w and passes the turn on.
func (w write) settle(now time.Time) {
	c := w.claim
	renewing := c.retire()
	owned, err := false, c.work.storeFailure()
	if err == nil {
		owned, err = w.apply(c.work.engine.storeContext(now), c.work.engine.store)
	}
	switch {
	case err != nil:
		c.work.noteFailure(err)
		w.retryInBackground(err)
	case owned && w.kind == finishes && c.room.hasCompany() && !c.isStaged():
		c.room.publish(see(store.Entry{Value: w.value, TTL: w.ttl}, nil))
	case !owned && renewing:
		c.report(LeaseLost, ErrLeaseLost)
	}
	c.leaveRoom()
}

func (e *Engine) backlogged() bool { return e.pending.Load() >= maxPending }

func (w write) retryInBackground(cause error) {
	c := w.claim
	e := c.work.engine
	e.pending.Add(1)
	pending := &pendingWrite{write: w}
	release := e.rooms.hold(c.room.name, pending)
	c.report(WriteDelayed, cause)
	go func() {
		err := pending.retry(cause)
		release()
		e.pending.Add(-1)
		if err != nil {
			c.report(WriteDropped, err)
		} else {
			c.report(WriteLanded, nil)
		}
	}()
}

func (w *pendingWrite) retry(err error) error {
	giveUp := time.Now().Add(min(w.claim.first.TTL, maxRetryTime))
	for pause := firstRetry; err != nil && time.Now().Before(giveUp); pause = min(2*pause, lastRetry) {
		select {
		case <-time.After(pause/2 + rand.N(pause/2)):
			err = w.attempt()
		case <-w.claim.work.engine.stopped.Done():
			return err
		}
	}
	return err
}
