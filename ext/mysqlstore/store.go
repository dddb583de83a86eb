// Package mysqlstore keeps a guard's records in MySQL 8 or MariaDB 10.11 and
// later, through database/sql and github.com/go-sql-driver/mysql. With
// [Store.Transact], a handler's effect and its answer are stored together or not at all.
package mysqlstore

import (
	"bytes"
	"context"
	"database/sql"
	"sync/atomic"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/record"
	"github.com/idempotency/idempotency/internal/store/sqlstore"
)

var dialect = sqlstore.Dialect{Package: "mysqlstore", Quote: "`", State: sqlState, ReadsFirst: true}

// Store is an [idempotency.Store] in one InnoDB table. It is safe for concurrent
// use, and needs no closing. Concurrent operations share statements.
type Store struct {
	db        *sqlstore.DB
	maxPacket atomic.Int64 // the server's max_allowed_packet, as last read
}

// Option is a setting of [New] and [Schema].
type Option = sqlstore.Option

// WithTable replaces the table name "idempotency_records" with name or database.name.
func WithTable(name string) Option { return func(table *string) { *table = name } }

// New returns a store on db, which it borrows and never closes.
func New(db *sql.DB, options ...Option) *Store {
	s := new(Store)
	s.db = sqlstore.New(dialect, sqlstore.PoolOf(db, newKiller().wrap), options)
	s.db.Send = s.send
	return s
}

// Validate reports settings that cannot work. [idempotency.New] calls it.
func (s *Store) Validate() error { return s.db.Invalid }

// Get implements [idempotency.Store].
func (s *Store) Get(ctx context.Context, name string) (idempotency.Entry, error) {
	return s.db.Get(ctx, name)
}

// Swap implements [idempotency.Store]. A success that does not fit in the server's
// max_allowed_packet is stored without its response, as one over max_response_bytes is.
func (s *Store) Swap(ctx context.Context, name string, old, value []byte, ttl time.Duration) (idempotency.Entry, bool, error) {
	entry, swapped, err := s.db.Swap(ctx, name, old, value, ttl)
	if sqlState(err) == sqlstore.TooLarge {
		// A call that is left without its outcome would read as abandoned.
		if r, unreadable := record.Decode(value); unreadable == nil && r.State == record.Succeeded {
			r.Sealed = nil
			entry, swapped, err = s.db.Swap(ctx, name, old, r.Encode(), ttl)
			if bytes.Equal(entry.Value, value) { // A resend has the value twice, so it may not fit where the first write did.
				return idempotency.Entry{}, true, nil
			}
		}
	}
	return entry, swapped, err
}

// List calls visit with the names of all unexpired records, a batch at a time.
// It holds no connection while visit runs.
func (s *Store) List(ctx context.Context, visit func(names []string) error) error {
	return s.db.List(ctx, listSQL, visit)
}

// RemoveExpired deletes expired rows, a batch to a transaction, and returns how
// many. New keys do this as they come, so call it only if rows must also go
// while there is no traffic.
func (s *Store) RemoveExpired(ctx context.Context) (removed int, err error) {
	if _, err := s.Get(ctx, ""); err != nil { // On a replica, or without autocommit, it must not delete.
		return 0, err
	}
	return s.db.SweepAll(ctx, sweepSQL)
}
