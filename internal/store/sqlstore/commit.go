package sqlstore

import (
	"context"
	"errors"
	"time"

	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/guard"
	"github.com/idempotency/idempotency/internal/store"
)

var errNoCall = misuse(errors.New("the context is not that of a guarded handler"))

// Tx is a handler's transaction under any driver.
type Tx struct {
	Run Runner
	// Rollback does nothing after Commit.
	Commit, Rollback func() error
}

// Transact begins a transaction, runs work on the driver's form of it, and ends it with [DB.Commit].
func (db *DB) Transact[T, R any](ctx context.Context, begin func() (T, *Tx, error), work func(T) (R, error)) (none R, err error) {
	call := guard.From(ctx)
	if call == nil {
		return none, errNoCall
	}
	handle, tx, err := begin()
	if err != nil {
		return none, conclude(ctx, call, db.fromTransaction(err))
	}
	defer func() { _ = tx.Rollback() }()
	response, err := work(handle)
	if err == nil {
		err = db.Commit(ctx, tx, response)
	} else if _, isStatus := status.FromError(err); !isStatus && conflicted(db.State(err)) {
		err = &commitError{err, statusConflict}
	}
	if err != nil {
		return none, err
	}
	return response, nil
}

// Commit writes the call's record in tx and commits it, or else rolls it back.
func (db *DB) Commit(ctx context.Context, tx *Tx, response any) error {
	call, err := guard.From(ctx), db.Invalid
	if tx == nil {
		err = errors.New("the transaction is nil")
	} else {
		defer func() { _ = tx.Rollback() }()
	}
	if call == nil {
		return errNoCall
	}
	if err == nil {
		err = call.Stage(ctx, txStore{db, db.onTable(tx.Run)}, response)
	}
	if err == nil {
		err = db.fromTransaction(tx.Commit())
	}
	return conclude(ctx, call, err)
}

// conclude tells the guard how a transaction ended, and returns the handler's error.
func conclude(ctx context.Context, call *guard.Call, err error) error {
	if err != nil {
		// Releasing is safe even if the commit landed: the claim is gone by then.
		err = idempotency.Release(explain(ctx, err))
	}
	call.NoteCommit(err)
	return err
}

// txStore is the store with its writes made in a handler's transaction.
type txStore struct {
	*DB
	run Runner
}

func (s txStore) Swap(ctx context.Context, name string, old, value []byte, ttl time.Duration) (store.Entry, bool, error) {
	op := &Op{Name: name, Old: old, Value: value, Millis: store.Millis(ttl), InTx: true}
	err := s.sendAlone(ctx, s.run, op)
	return op.entry, op.Swapped, s.fromTransaction(err)
}
