package redisstore

import (
	"sync/atomic"
	"time"

	"github.com/idempotency/idempotency/internal/store"
)

// request is a swap, or a read when value is nil.
type request struct {
	key        string
	old, value argument
	millis     int64
	resent     bool // it goes with the script's text, which no flush can remove
}

// argument lets go-redis send bytes through a pointer, which allocates nothing.
type argument []byte

func (a *argument) MarshalBinary() ([]byte, error) { return *a, nil }

type result struct {
	entry   store.Entry
	swapped bool
	err     error
	inDoubt bool // the failed write may be applied
	resend  bool // another try may succeed at once
}

// operation is a request on its way.
type operation struct {
	request
	result
	deadline time.Time
	// taken is set by whoever comes first: a sender, or a caller who leaves.
	taken atomic.Bool
	done  chan struct{}
}
