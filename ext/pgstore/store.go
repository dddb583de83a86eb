// Package pgstore keeps a guard's records in PostgreSQL 15 or later, through pgx
// or database/sql. With [Store.Transact], a handler's effect and its answer are
// stored together or not at all.
package pgstore

import (
	"context"
	"database/sql"
	"strings"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/store/sqlstore"
)

var dialect = sqlstore.Dialect{Package: "pgstore", Quote: `"`, State: sqlState, Send: send}

// Store is an [idempotency.Store] in one table. It is safe for concurrent use,
// and needs no closing. Concurrent operations share statements.
type Store struct {
	db     *sqlstore.DB
	pooled atomic.Bool // whether a pooler has lost a prepared statement
}

// Option is a setting of [New], [NewSQL] and [Schema].
type Option = sqlstore.Option

// WithTable replaces the table name "idempotency_records". It reads name, or
// schema.name, as PostgreSQL does without quotes.
func WithTable(name string) Option { return func(table *string) { *table = strings.ToLower(name) } }

// New returns a store on a pgx pool, which it borrows and never closes.
func New(db *pgxpool.Pool, options ...Option) *Store {
	s := new(Store)
	s.db = sqlstore.New(dialect, s.poolOf(db), options)
	return s
}

// NewSQL is [New] for database/sql.
func NewSQL(db *sql.DB, options ...Option) *Store {
	s := new(Store)
	s.db = sqlstore.New(dialect, sqlstore.PoolOf(db, func(run sqlstore.Runner) sqlstore.Runner { return plainArgs(s.adaptToPooler(run)) }), options)
	return s
}

// Validate reports settings that cannot work. [idempotency.New] calls it.
func (s *Store) Validate() error { return s.db.Invalid }

// Get implements [idempotency.Store].
func (s *Store) Get(ctx context.Context, name string) (idempotency.Entry, error) {
	return s.db.Get(ctx, name)
}

// Swap implements [idempotency.Store].
func (s *Store) Swap(ctx context.Context, name string, old, value []byte, ttl time.Duration) (idempotency.Entry, bool, error) {
	return s.db.Swap(ctx, name, old, value, ttl)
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
	return s.db.SweepAll(ctx, sweepSQL)
}
