package engine

import (
	"context"
	"time"

	"github.com/idempotency/idempotency/internal/record"
)

// Issue stores an unspent token under name.
func (e *Engine) Issue(ctx context.Context, name string, lifetime time.Duration) error {
	if e.closed.Load() {
		return ErrClosed
	}
	ctx, cancel := context.WithTimeout(ctx, e.timeout)
	defer cancel()
	token := record.Record{State: record.Issued, Owner: record.NewOwner()}
	_, swapped, err := e.store.Swap(ctx, name, nil, token.Encode(), lifetime)
	if err == nil && !swapped {
		return errContended
	}
	return err
}
