// Package store defines what the guard needs from a database: bytes that
// expire, read and swapped atomically.
package store

import (
	"context"
	"errors"
	"time"
)

// Store holds values by name until they expire. It is safe for concurrent
// use, decides on its primary copy and its own clock, and returns by the
// deadline of a call's context. Neither side modifies a slice that has passed between
// them.
type Store interface {
	// Get reads a name's entry.
	Get(ctx context.Context, name string) (Entry, error)

	// Swap stores value for ttl if name holds old, or holds nothing and old is
	// nil. If name already holds value it is stored again, which makes a resend
	// succeed. Otherwise Swap changes nothing and returns what name holds.
	// A ttl rounds up to a whole millisecond, and is at least one.
	//
	// After an error the write may have been applied, or may be yet, unless
	// the error wraps ErrNotApplied.
	Swap(ctx context.Context, name string, old, value []byte, ttl time.Duration) (current Entry, swapped bool, err error)
}

// Entry is what a name holds at one instant.
type Entry struct {
	// Value is nil when the name holds nothing.
	Value []byte
	// TTL is the time until Value expires.
	TTL time.Duration
	// Now is the store's clock. Only Get must set it.
	Now time.Time
}

// ErrNotApplied marks a failed write that has not been applied and never will be.
var ErrNotApplied = errors.New("write not applied")

// ErrUnreplicated marks a write that the primary has, and too few replicas.
var ErrUnreplicated = errors.New("write not replicated")

// Validator is a Store that can be built with settings that cannot work.
type Validator interface {
	Validate() error
}

// Checker is a Store that can tell whether all its servers are fit for use.
type Checker interface {
	Check(ctx context.Context) error
}

// Lister is a Store that can visit its names, in batches, in any order and
// possibly more than once. It makes one call to visit at a time.
type Lister interface {
	List(ctx context.Context, visit func(names []string) error) error
}

// Transactional is a Store whose records a handler can write in a transaction
// of its own.
type Transactional interface {
	JoinsTransactions()
}

// Millis rounds a ttl as Swap promises, so that nothing is stored without expiry.
func Millis(ttl time.Duration) int64 {
	return max(1, int64((ttl+time.Millisecond-1)/time.Millisecond))
}
