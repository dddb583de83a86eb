package lease

import (
	"errors"
	"time"

	"github.com/idempotency/idempotency/internal/record"
	"github.com/idempotency/idempotency/internal/store"
)

// Request asks for the lease on a key.
type Request struct {
	Name        string
	Fingerprint record.Fingerprint
	Retention   time.Duration
	// Details goes into the claim, and tells an operator what it is.
	Details []byte
	// Resume is set for a resumable call. It is asked about an unfinished claim,
	// and returns the details of the claim to replace it with, or an obstacle.
	Resume func(unfinished *record.Record) (details []byte, err error)
	// TakeOver lets the request replace an abandoned claim.
	TakeOver bool
	// NeedsToken refuses a name that was never issued as a token.
	NeedsToken bool
	// Transactional says that a call with no outcome recorded has had no effect.
	Transactional bool
	// LocalIfStoreDown asks for a local lease, and not an error, when the store
	// fails and no rival is known. See [Lease.StoreError].
	LocalIfStoreDown bool
	// NoReplay says that the caller does not need the response of an earlier success.
	NoReplay bool
	// Large is set if that response may be over the default limit.
	Large bool
	// NextLock, unless empty, is the lock that the call will ask for next.
	NextLock string

	lock *waiter // nil for a key
}

// replaceable reports whether another call may take the name once the lease lapses.
func (r *Request) replaceable() bool { return r.TakeOver || r.Resume != nil }

// Why a request gets no lease. It may also get a [FinishedError], a
// [*StoreError], or the error of its caller's context.
var (
	ErrRunning    = errors.New("another call holds the lease")
	ErrAbandoned  = errors.New("another call's lease lapsed without an outcome")
	ErrUnreadable = record.ErrUnreadable
	ErrReused     = errors.New("the record is of a different request")
	ErrNoToken    = errors.New("no such token was issued")
)

// FinishedError means that an earlier call has recorded its outcome.
type FinishedError struct{ Record *record.Record }

func (FinishedError) Error() string { return "an earlier call has finished" }

// StoreError means that the store did not answer.
type StoreError struct{ Err error }

func (e *StoreError) Error() string { return e.Err.Error() }
func (e *StoreError) Unwrap() error { return e.Err }

// observation is what one store operation showed of a name, or how it failed.
type observation struct {
	record.Snapshot
	err    error     // a *StoreError
	readAt time.Time // when the operation was sent, if it was a read
	// partial is set if the store may have left out the response of a success.
	partial bool
}

func observe(entry store.Entry, err error) *observation {
	if err != nil {
		return failed(err)
	}
	return &observation{Snapshot: record.Read(entry)}
}

func failed(err error) *observation { return &observation{err: &StoreError{err}} }

func (o *observation) running() bool { return o != nil && o.Status == record.StatusRunning }

// obstacle returns why r cannot replace what was seen, or nil if it may try to.
func (r *Request) obstacle(seen *observation) error {
	switch seen.Status {
	case record.StatusAbsent, record.StatusReleased, record.StatusUnspent:
		if r.NeedsToken && (seen.Value == nil || seen.State == record.Vacant) {
			return ErrNoToken
		}
		return nil
	case record.StatusRunning, record.StatusAbandoned, record.StatusUnfinished, record.StatusSucceeded, record.StatusFailed:
		switch {
		case seen.Fingerprint != r.Fingerprint:
			return ErrReused
		case seen.Finished():
			return FinishedError{&seen.Record}
		case seen.running():
			return ErrRunning
		case seen.Status == record.StatusUnfinished && r.Resume != nil:
			_, err := r.Resume(&seen.Record)
			return err
		case r.TakeOver && seen.Status == record.StatusAbandoned:
			return nil
		}
		return ErrAbandoned
	}
	if seen.err != nil {
		return seen.err
	}
	return ErrUnreadable
}
