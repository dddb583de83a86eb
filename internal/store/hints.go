package store

import (
	"bytes"
	"context"
	"time"
)

// Hints tell a store more about one operation. They travel in its context, so
// they pass through any wrapper. The zero value is the safe one.
type Hints struct {
	// SendBy, unless zero, is when the operation becomes too late to be answered
	// in time. If it is still queued then, it is best failed with ErrNotApplied.
	SendBy time.Time
	// Done is set for a claim, and is how the record of the same request's success
	// starts. A swap that meets such a record may leave out its TTL. If DoneSuffices,
	// it may also show Done in place of the whole value.
	Done         []byte
	DoneSuffices bool
	// Large is set if that record may be over LargeValue.
	Large bool
	// MayForget is set for a write whose loss in a failover would let no work
	// run again, so that it need not wait for replicas.
	MayForget bool
	// Warn logs something that the operator should know but that fails no call.
	// It is nil outside a guard.
	Warn func(error)
}

const (
	// BulkyValue is the length above which a value is worth some effort not to fetch.
	BulkyValue = 8 << 10
	// LargeValue leaves room for a response of the default limit.
	LargeValue = 128 << 10
)

// HintsKey is the context key of a *Hints.
type HintsKey struct{}

// HintsFrom returns an operation's hints, which must not be changed.
func HintsFrom(ctx context.Context) *Hints {
	if hints, ok := ctx.Value(HintsKey{}).(*Hints); ok {
		return hints
	}
	return new(Hints)
}

// IsDone reports whether value starts with Done.
func (h *Hints) IsDone(value []byte) bool { return h.Done != nil && bytes.HasPrefix(value, h.Done) }
