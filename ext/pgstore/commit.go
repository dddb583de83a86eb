package pgstore

import (
	"context"
	"database/sql"
	"errors"

	"github.com/jackc/pgx/v5"

	"github.com/idempotency/idempotency/internal/store/sqlstore"
)

// Beginner starts top-level transactions, as a pgx pool or connection does.
type Beginner interface {
	BeginTx(ctx context.Context, options pgx.TxOptions) (pgx.Tx, error)
}

// SQLTx is a [sql.Tx] that cannot be ended. It has ExecContext, PrepareContext,
// QueryContext and QueryRowContext, which is what sqlc and GORM ask for.
type SQLTx = sqlstore.Querier

// Transact runs work in a new transaction on db, and commits it together with
// the call's record. If work fails or panics, it rolls back. The Commit of the
// transaction that work is given always fails.
//
// The method needs the rule transactional: true, and its guard must be on s.
// ctx is the handler's, and db leads to the store's database. Return both
// results from the handler. An error is work's own, or has a status that tells
// the caller what to do, with the database's error only in its chain:
//
//   - Aborted: rolled back, after a serialization failure or a deadlock, or
//     because the call was taken over ([idempotency.ErrLeaseLost]).
//   - Unavailable: the connection failed, perhaps after the commit. A retry
//     with the same key gets the answer if so, and runs if not.
//   - Internal: rolled back, for a reason that a retry is unlikely to change.
func (s *Store) Transact[R any](ctx context.Context, db Beginner, work func(tx pgx.Tx) (R, error)) (R, error) {
	return s.db.Transact(ctx, func() (pgx.Tx, *sqlstore.Tx, error) {
		tx, err := db.BeginTx(ctx, pgx.TxOptions{})
		return withoutCommit{tx}, joinPgx(ctx, tx), err
	}, work)
}

// TransactSQL is [Store.Transact] for database/sql.
func (s *Store) TransactSQL[R any](ctx context.Context, db *sql.DB, work func(tx SQLTx) (R, error)) (R, error) {
	return s.db.Transact(ctx, func() (SQLTx, *sqlstore.Tx, error) {
		tx, err := db.BeginTx(ctx, nil)
		return struct{ SQLTx }{tx}, s.joinSQL(tx), err // Not even a type assertion can end it.
	}, work)
}

type withoutCommit struct{ pgx.Tx }

func (withoutCommit) Commit(context.Context) error {
	return errors.New("pgstore: Transact commits, with the call's record, when its function returns")
}

// Commit is the end of [Store.Transact], for a transaction that the handler has begun
// itself: it writes the call's record in tx and commits tx, or else rolls it
// back. response is what the handler will return. tx must not be a nested
// transaction, whose commit only releases a savepoint.
func (s *Store) Commit(ctx context.Context, tx pgx.Tx, response any) error {
	return s.db.Commit(ctx, joinPgx(ctx, tx), response)
}

// CommitSQL is [Store.Commit] for database/sql.
func (s *Store) CommitSQL(ctx context.Context, tx *sql.Tx, response any) error {
	return s.db.Commit(ctx, s.joinSQL(tx), response)
}

// JoinsTransactions tells a guard that its methods may be transactional.
func (s *Store) JoinsTransactions() {}

func joinPgx(ctx context.Context, tx pgx.Tx) *sqlstore.Tx {
	if tx == nil {
		return nil
	}
	return &sqlstore.Tx{
		// A lost prepared statement would abort the transaction, so it uses none.
		Run:      unprepared(runPgx(tx.Query)),
		Commit:   func() error { return tx.Commit(ctx) },
		Rollback: func() error { return tx.Rollback(ctx) },
	}
}

func (s *Store) joinSQL(tx *sql.Tx) *sqlstore.Tx {
	if tx == nil {
		return nil
	}
	run := sqlstore.RunSQL(tx)
	if s.pooled.Load() { // which shows that the driver is pgx
		run = unprepared(run)
	}
	return &sqlstore.Tx{Run: run, Commit: tx.Commit, Rollback: tx.Rollback}
}
