package mysqlstore

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"sync"

	"github.com/idempotency/idempotency/internal/store/sqlstore"
)

// Tx is a [sql.Tx] that cannot be ended. It has ExecContext, PrepareContext,
// QueryContext and QueryRowContext, which is what sqlc and GORM ask for.
type Tx = sqlstore.Querier

// Transact runs work in a new transaction on db, and commits it together with
// the call's record. If work fails or panics, it rolls back. work must write
// only to InnoDB tables, and run no statement that commits, as DDL does.
//
// The method needs the rule transactional: true, and its guard must be on s.
// ctx is the handler's, and db leads to the store's database. Return both
// results from the handler. An error is work's own, or has a status that tells
// the caller what to do, with the database's error only in its chain:
//
//   - Aborted: rolled back, after a deadlock or because the call was taken
//     over, in which case it wraps idempotency.ErrLeaseLost.
//   - Unavailable: the connection failed, perhaps after the commit. A retry
//     with the same key gets the answer if so, and runs if not.
//   - Internal: rolled back, for a reason that a retry is unlikely to change.
func (s *Store) Transact[R any](ctx context.Context, db *sql.DB, work func(tx Tx) (R, error)) (R, error) {
	return s.db.Transact(ctx, func() (Tx, *sqlstore.Tx, error) { return begin(ctx, db) }, work)
}

// JoinsTransactions tells a guard that its methods may be transactional.
func (s *Store) JoinsTransactions() {}

// begin guards against a handler that goes on after a deadlock has rolled its
// transaction back. With autocommit off, its later statements start a new one
// and do not commit by themselves. That one lacks the savepoint, so it is refused.
func begin(ctx context.Context, db *sql.DB) (Tx, *sqlstore.Tx, error) {
	conn, err := db.Conn(ctx)
	if err != nil {
		return nil, nil, err
	}
	tx, err := conn.BeginTx(ctx, nil)
	if err != nil {
		_ = conn.Close()
		return nil, nil, err
	}
	exec := func(on Tx, statements ...string) (err error) {
		for i := 0; i < len(statements) && err == nil; i++ {
			_, err = on.ExecContext(ctx, statements[i])
		}
		return err
	}
	var committed bool
	end := sync.OnceValue(func() error {
		// Turning autocommit on commits what is open, so it needs a transaction that is known to be over.
		if !committed && tx.Rollback() != nil || exec(conn, "SET autocommit = @idempotency_autocommit") != nil {
			return conn.Raw(func(any) error { return driver.ErrBadConn }) // which closes it for good
		}
		return conn.Close()
	})
	if err := exec(tx, "SET @idempotency_autocommit = @@autocommit, autocommit = 0", "SAVEPOINT idempotency"); err != nil {
		_ = end()
		return nil, nil, err
	}
	commit := func() error {
		err := exec(tx, "RELEASE SAVEPOINT idempotency")
		if err == nil {
			err = tx.Commit()
		}
		committed = err == nil
		return err
	}
	// Not even a type assertion lets the handler end tx.
	return struct{ Tx }{tx}, &sqlstore.Tx{Run: sqlstore.RunSQL(tx), Commit: commit, Rollback: end}, nil
}
