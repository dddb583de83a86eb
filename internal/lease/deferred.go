package lease

import (
	"sync/atomic"
	"time"
)

const (
	// timerDelay is the longest that a call goes without timers of its own.
	timerDelay = 50 * time.Millisecond
	// minDeferred is the shortest time beside which that delay does not matter.
	minDeferred = 20 * timerDelay
)

// deferredTimers starts the timers of many calls from a single one. Most calls
// end within a few round trips, and so never pay for their own.
type deferredTimers struct {
	slots [4096]atomic.Pointer[deferral]
	next  atomic.Uint32
	armed atomic.Bool
}

// deferral is one wait for timers.
type deferral struct {
	owner interface{ startTimers() }
	slot  *atomic.Pointer[deferral]
}

// add has the timers of d's owner started: within timerDelay if the first is
// due much later than that, and otherwise at once.
func (t *deferredTimers) add(d *deferral, firstDue time.Duration) {
	d.slot = &t.slots[t.next.Add(1)%uint32(len(t.slots))]
	if firstDue < minDeferred || !d.slot.CompareAndSwap(nil, d) {
		d.owner.startTimers()
	} else if !t.armed.Load() && t.armed.CompareAndSwap(false, true) {
		time.AfterFunc(timerDelay, t.startAll)
	}
}

// withdraw reports whether it came in time to keep the timers from being started.
func (d *deferral) withdraw() bool { return d.slot != nil && d.slot.CompareAndSwap(d, nil) }

func (t *deferredTimers) startAll() {
	t.armed.Store(false) // first, so that a deferral which the loop misses arms it again
	for i := range t.slots {
		if d := t.slots[i].Load(); d != nil && d.withdraw() {
			d.owner.startTimers()
		}
	}
}
