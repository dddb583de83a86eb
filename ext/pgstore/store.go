// Package pgstore keeps a guard's records in PostgreSQL, through pgx or
// database/sql. A handler can commit its record in its own transaction, so
// that its effect and its answer are stored together or not at all.
package pgstore

import (
	"bytes"
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/store"
)

// Store is an [idempotency.Store] in one table. It is safe for concurrent use,
// starts no goroutine and needs no closing.
type Store struct {
	pool    pool
	table   string
	sql     statements
	invalid error
	inserts atomic.Uint64
}

var _ interface {
	store.Store
	store.Lister
	store.Checker
	store.Validator
	store.Transactional
} = (*Store)(nil)

// Option is a setting of [New] and [NewSQL].
type Option func(*Store)

// WithTable replaces the table name "idempotency_records". It reads name, or
// schema.name, as PostgreSQL does without quotes.
func WithTable(name string) Option {
	return func(s *Store) { s.table = name }
}

// New returns a store on a pgx pool, which it borrows and never closes.
func New(db *pgxpool.Pool, options ...Option) *Store {
	return newStore(pgxPool{db}, db == nil, options)
}

// NewSQL is [New] for database/sql.
func NewSQL(db *sql.DB, options ...Option) *Store {
	return newStore(sqlPool{db}, db == nil, options)
}

func newStore(p pool, isNil bool, options []Option) *Store {
	s := &Store{pool: p, table: defaultTable}
	for _, option := range options {
		if option != nil {
			option(s)
		}
	}
	if s.table, s.invalid = quoteTable(s.table); isNil {
		s.invalid = errors.New("pgstore: the database is nil")
	}
	s.sql = statementsFor(s.table)
	return s
}

// Validate reports settings that cannot work. [idempotency.New] calls it.
func (s *Store) Validate() error { return s.invalid }

// Get implements [idempotency.Store].
func (s *Store) Get(ctx context.Context, name string) (idempotency.Entry, error) {
	return s.get(ctx, s.autocommit, name)
}

// Swap implements [idempotency.Store].
func (s *Store) Swap(ctx context.Context, name string, old, value []byte, ttl time.Duration) (idempotency.Entry, bool, error) {
	statement := s.sql.update
	if old == nil {
		statement = s.sql.insert
		if s.inserts.Add(1)%sweepEvery == 1 {
			statement = s.sql.insertAndSweep
		}
	}
	return swap(ctx, s.autocommit, statement, name, old, value, ttl)
}

// List calls visit with the names of all unexpired records, a batch at a time.
// It holds no connection while visit runs.
func (s *Store) List(ctx context.Context, visit func(names []string) error) error {
	for after := ""; ; {
		var page []byte
		if err := s.autocommit(ctx, s.sql.list, []any{after}, &page); err != nil || page == nil {
			return err
		}
		var names []string
		if err := json.Unmarshal(page, &names); err != nil {
			return fmt.Errorf("pgstore: %w", err)
		}
		after = names[len(names)-1]
		if err := visit(names); err != nil {
			return err
		}
	}
}

// RemoveExpired deletes expired rows, a batch to a transaction, and returns how
// many. New keys do this as they come, so call it only if rows must also go
// while there is no traffic.
func (s *Store) RemoveExpired(ctx context.Context) (removed int, err error) {
	for {
		var batch int
		if err := s.autocommit(ctx, s.sql.sweep, nil, &batch); err != nil {
			return removed, err
		}
		if removed += batch; batch < sweepBatch {
			return removed, nil
		}
	}
}

func (s *Store) get(ctx context.Context, run query, name string) (store.Entry, error) {
	var seen row
	var standby bool
	if err := run(ctx, s.sql.get, []any{name}, &seen.now, &seen.value, &seen.expires, &standby); err != nil {
		return store.Entry{}, err
	}
	if standby {
		return store.Entry{}, errStandby
	}
	return seen.entry(), nil
}

func swap(ctx context.Context, run query, statement, name string, old, value []byte, ttl time.Duration) (store.Entry, bool, error) {
	args := []any{name, value, store.Millis(ttl)}
	if old != nil {
		args = append(args, old)
	}
	for {
		var seen row
		var swapped bool
		if err := run(ctx, statement, args, &seen.now, &seen.value, &seen.expires, &swapped); err != nil || swapped {
			return store.Entry{}, err == nil, err
		}
		if !seen.holds(old) && !seen.holds(value) {
			return seen.entry(), false, nil
		}
		// The write lost to one that the statement's snapshot was too early to see.
	}
}

// row is a name as one statement saw it.
type row struct {
	now, expires time.Time
	value        []byte // nil if absent or expired
}

func (r *row) holds(value []byte) bool {
	return (r.value == nil) == (value == nil) && bytes.Equal(r.value, value)
}

func (r *row) entry() store.Entry {
	return store.Entry{Value: r.value, TTL: r.expires.Sub(r.now), Now: r.now}
}
