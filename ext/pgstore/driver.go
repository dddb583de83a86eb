package pgstore

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/idempotency/idempotency/internal/store"
)

// SQLSTATE codes and classes.
const (
	readOnly             = "25006"
	serializationFailure = "40001"
	deadlock             = "40P01"
	ruleViolations       = "42" // such as a missing table or privilege
	undefinedTable       = "42P01"
	diskFull             = "53100"
	lockTimeout          = "55P03"
)

// query runs a statement and scans its one row into dest, if there is a dest.
type query func(ctx context.Context, statement string, args []any, dest ...any) error

// pool lends connections. Taking one is a step of its own, because a failure
// there is certain to have written nothing.
type pool interface {
	acquire(ctx context.Context) (run query, release func(), err error)
}

type pgxPool struct{ db *pgxpool.Pool }

func (p pgxPool) acquire(ctx context.Context) (query, func(), error) {
	conn, err := p.db.Acquire(ctx)
	if err != nil {
		return nil, nil, err
	}
	return pgxQuery(conn), conn.Release, nil
}

func pgxQuery(conn interface {
	QueryRow(context.Context, string, ...any) pgx.Row
},
) query {
	return func(ctx context.Context, statement string, args []any, dest ...any) error {
		return scan(conn.QueryRow(ctx, statement, args...), dest)
	}
}

type sqlPool struct{ db *sql.DB }

func (p sqlPool) acquire(ctx context.Context) (query, func(), error) {
	conn, err := p.db.Conn(ctx)
	if err != nil {
		return nil, nil, err
	}
	return sqlQuery(conn), func() { _ = conn.Close() }, nil
}

func sqlQuery(conn interface {
	QueryRowContext(context.Context, string, ...any) *sql.Row
},
) query {
	return func(ctx context.Context, statement string, args []any, dest ...any) error {
		return scan(conn.QueryRowContext(ctx, statement, args...), dest)
	}
}

func scan(row pgx.Row, dest []any) error {
	if err := row.Scan(dest...); len(dest) > 0 || !errors.Is(err, sql.ErrNoRows) {
		return err
	}
	return nil
}

// autocommit is the query that runs a statement as a transaction of its own.
func (s *Store) autocommit(ctx context.Context, statement string, args []any, dest ...any) error {
	if s.invalid != nil {
		return notApplied{s.invalid}
	}
	run, release, err := s.pool.acquire(ctx)
	if err != nil {
		return notApplied{fmt.Errorf("pgstore: get a connection: %w", err)}
	}
	defer release()
	// A database whose default isolation is above READ COMMITTED fails the loser of any race.
	for err = run(ctx, statement, args, dest...); conflicted(err); {
		err = run(ctx, statement, args, dest...)
	}
	if err == nil {
		return nil
	}
	// Only the server's own refusal is certain. Any other error, even one that
	// a driver calls safe to retry, may have followed the commit.
	switch code := sqlState(err); {
	case code == undefinedTable:
		return notApplied{fmt.Errorf("%w: %w", s.errNoTable(), err)}
	case code == readOnly, code == diskFull, code == lockTimeout, strings.HasPrefix(code, ruleViolations):
		return notApplied{fmt.Errorf("pgstore: %w", err)}
	}
	return fmt.Errorf("pgstore: %w", err)
}

// notApplied marks an error without changing its text, which reads share.
type notApplied struct{ error }

func (e notApplied) Unwrap() []error { return []error{e.error, store.ErrNotApplied} }

// conflicted reports whether PostgreSQL rolled a transaction back in favour of another.
func conflicted(err error) bool {
	code := sqlState(err)
	return code == serializationFailure || code == deadlock
}

func sqlState(err error) string {
	var server interface{ SQLState() string }
	if errors.As(err, &server) {
		return server.SQLState()
	}
	return ""
}
