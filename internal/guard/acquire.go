package guard

import (
	"cmp"
	"context"
	"errors"

	"github.com/idempotency/idempotency/internal/lease"
	"github.com/idempotency/idempotency/internal/policy"
	"github.com/idempotency/idempotency/internal/record"
	"github.com/idempotency/idempotency/internal/store"
)

// acquire takes the call's key and then its locks, so that a duplicate does
// not wait for them. Unless it succeeds, it gives the key back.
func (c *Call) acquire(details []byte, resources []policy.Resource) (err error) {
	p := c.Policy
	if deadline, ok := c.caller.Deadline(); ok && !deadline.After(c.start) {
		return context.DeadlineExceeded
	}
	ready := false
	if c.Target.Name != "" {
		c.claim = lease.Request{
			Name: c.Target.Name, Fingerprint: c.Target.Fingerprint, Retention: c.Target.Retention, Details: details,
			TakeOver: p.TakeOver, NeedsToken: p.Token, Transactional: p.Transactional, LocalIfStoreDown: p.RunWhenStoreDown,
			NoReplay: !c.wantsResponse(), Large: p.MaxResponseBytes > store.LargeValue,
		}
		// A duplicate then has the lock for a moment, which would get calls that do not wait refused.
		if len(resources) > 0 && p.Wait > 0 && !p.RunWhenStoreDown {
			c.claim.NextLock = lockName(resources[0])
		}
		if p.Resumable {
			c.claim.Resume = c.resume
		}
		if c.lease, err = c.holder.Acquire(&c.claim); err != nil {
			return err
		}
		defer func() {
			if !ready {
				c.lease.Cancel()
			}
		}()
		if c.storeErr = c.lease.StoreError(); p.Resumable {
			c.journal = openJournal(c)
		}
	}
	if err := cmp.Or(c.lock(resources), c.caller.Err()); err != nil {
		return err
	}
	if c.leaseLost.Load() {
		return errBusy // a lease lapsed during the wait for a later one
	}
	ready = true
	return nil
}

// lock takes the call's locks. While it waits for one, its claim says that the
// handler has not started, so that a crash leaves the key free. A takeover's
// never does, because the earlier run may have had effects.
func (c *Call) lock(resources []policy.Resource) error {
	if len(resources) == 0 {
		return nil
	}
	beforeWait := func() {
		if c.lease != nil && !c.Takeover() && !c.claimDetails().GetNotStarted() {
			c.details.NotStarted = true
			_ = c.lease.Update(c.details.Encode()) // if this fails, a crash only reads as abandoned
		}
	}
	for i := 0; i < len(resources) && c.storeErr == nil; i++ {
		name := c.claim.NextLock
		if i > 0 || name == "" {
			name = lockName(resources[i])
		}
		lock, err := c.holder.Lock(name, beforeWait)
		_, storeDown := errors.AsType[*lease.StoreError](err)
		switch {
		case err == nil:
			c.locks = append(c.locks, heldLock{resources[i], lock})
		case storeDown && c.Policy.RunWhenStoreDown && !c.holder.SawRival.Load() && !errors.Is(err, lease.ErrClosed):
			c.storeErr = err
		case storeDown || c.caller.Err() != nil:
			return err
		default: // whatever stands in a lock's way, this call's own outcome is in no doubt
			return errBusy
		}
	}
	if !c.details.GetNotStarted() {
		return nil
	}
	c.details.NotStarted = false
	if err := c.lease.Update(c.details.Encode()); errors.Is(err, lease.ErrLost) {
		return errBusy
	} else if err != nil {
		return &lease.StoreError{Err: err}
	}
	return nil
}

func lockName(resource policy.Resource) string {
	id := record.Identify(record.KindLock, "", "lock", resource.Kind, resource.ID)
	return id.Name()
}
