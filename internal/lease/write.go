package lease

import (
	"bytes"
	"errors"
	"time"

	"github.com/idempotency/idempotency/internal/event"
	"github.com/idempotency/idempotency/internal/record"
	"github.com/idempotency/idempotency/internal/store"
)

// replicaPatience is how long a release waits for replicas. It outlasts a planned failover.
const replicaPatience = 15 * time.Second

var (
	errBacklog   = errors.New("too many records are waiting to be written")
	errContended = errors.New("the record keeps changing")
	errForgotten = errors.New("a running call's claim is missing or has been rolled back")
	errNoClock   = errors.New("the store's clock could not be read")
	errCommitted = errors.New("the handler's transaction has recorded the outcome")
)

// write replaces a lease's claim: with a renewed claim, an outcome or a release.
type write struct {
	// value is nil in a renewal, whose value is the claim as it is when each swap is sent.
	value []byte
	ttl   time.Duration
	// ifExpired, unless nil, takes the place of value if the name holds nothing.
	ifExpired []byte
	// needsClaim forbids the write if the store has forgotten the claim. Without
	// it the write goes ahead, since a late record is better than none.
	needsClaim bool
	mayForget  bool // see store.Hints
	kind       writeKind
}

type writeKind uint8

const (
	renewal writeKind = iota // the claim again, for a new lease
	outcome                  // a success or a kept failure
	release                  // anything that lets a retry run
)

// needsRetry reports whether a write's error leaves it still to be made.
func needsRetry(err error) bool {
	return err != nil && !errors.Is(err, ErrLost) && !errors.Is(err, errCommitted)
}

// send makes w in the guard's own store.
func (l *Lease) send(by sender, w *write) error {
	s := paced{l.holder.manager, l.holder.caller, by, store.Hints{MayForget: w.mayForget}}
	return l.swap(s.swap, w)
}

// swapFunc is a store's Swap, which is also told the time.
type swapFunc func(now time.Time, name string, old, value []byte, ttl time.Duration) (store.Entry, bool, error)

// swap makes w. It returns ErrLost if the name is another call's by now.
func (l *Lease) swap(swap swapFunc, w *write) error {
	l.mu.Lock()
	acknowledged := l.written
	l.mu.Unlock()
	expected := acknowledged
	for range maxSwaps {
		sent := time.Now()
		value, ttl := l.prepare(w, expected, sent)
		if value == nil {
			return ErrLost
		}
		current, swapped, err := swap(sent, l.request.Name, expected, value, ttl)
		switch {
		case w.kind == release && errors.Is(err, store.ErrUnreplicated) && (w.mayForget || time.Since(l.began) > replicaPatience):
			return nil // if a failover forgets it, the call only reads as abandoned
		case err != nil:
			return err
		case swapped && w.kind == renewal:
			l.noteRenewed(value, sent)
			return nil
		case swapped:
			return nil
		}
		if err := l.mayReplace(w, current.Value, acknowledged); err != nil {
			return err
		}
		expected = current.Value
	}
	return errContended
}

// prepare returns what w stores in place of expected, or nil once renewal is over.
func (l *Lease) prepare(w *write, expected []byte, sent time.Time) (value []byte, ttl time.Duration) {
	l.mu.Lock()
	defer l.mu.Unlock()
	switch value, ttl = w.value, w.ttl; {
	case w.kind == renewal && !l.held:
		return nil, 0
	case w.kind == renewal:
		// New bytes make a takeover that read the old ones fail. Encoding them only
		// now keeps a slow renewal from putting back older details.
		l.revision++
		value, ttl = l.encodeClaim(), l.ttl()
	case expected == nil && w.ifExpired != nil:
		value, ttl = w.ifExpired, record.ReleasedTTL
	}
	l.keptUntil = min(l.keptUntil, sent.Sub(l.began)+ttl) // the write may land, whatever the store answers
	return value, ttl
}

func (l *Lease) noteRenewed(value []byte, sent time.Time) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.written, l.renewedAt = value, sent.Sub(l.began); l.held {
		l.keptUntil = l.renewedAt + l.leastLife()
	}
}

// mayReplace returns nil if w may be tried on what a failed swap found in place of the acknowledged claim.
func (l *Lease) mayReplace(w *write, value, acknowledged []byte) error {
	l.mu.Lock()
	staged, owner := l.staged, l.owner
	l.mu.Unlock()
	found, _ := record.Decode(value)
	known, _ := record.Decode(acknowledged)
	missing := value == nil || bytes.Equal(value, l.prior.Value)
	if missing || found.Owner == owner && found.Revision < known.Revision {
		l.reportForgotten()
	}
	switch {
	case found.State == record.Claimed && found.Owner == owner:
		return nil // a renewal got in between, or landed though its reply was lost
	case staged != nil && bytes.Equal(value, staged):
		return errCommitted
	case missing && !w.needsClaim:
		return nil // the claim never arrived, or the store has forgotten it
	}
	return ErrLost
}

// reportForgotten tells, once, of a claim that the store should still have had.
// A claim that was never acknowledged has no keptUntil.
func (l *Lease) reportForgotten() {
	l.mu.Lock()
	tooEarly := time.Since(l.began) < l.keptUntil
	l.keptUntil = 0
	l.mu.Unlock()
	if tooEarly {
		l.holder.manager.report(l, event.ClaimForgotten, errForgotten)
	}
}
